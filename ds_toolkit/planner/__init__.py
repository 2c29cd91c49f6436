"""Predicting a job's memory and speed from its config alone."""
