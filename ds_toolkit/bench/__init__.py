"""Benchmark the strategies against each other on equal work."""
