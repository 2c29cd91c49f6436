"""Predict a job's memory use and speed from the model's config, without loading any weights."""
