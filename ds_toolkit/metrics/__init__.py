"""Scores of predictions against their targets."""
