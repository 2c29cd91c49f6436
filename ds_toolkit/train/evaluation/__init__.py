"""Compute losses, predictions and scores without training, and pick the best evaluation."""
