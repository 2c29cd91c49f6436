"""Strategies side by side, on equal work."""
