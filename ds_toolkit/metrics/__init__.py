"""Computes the metrics that compare predictions with their targets."""
