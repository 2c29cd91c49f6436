"""Declare, parse and validate a run's flags and its parallelism strategy, without importing torch."""
