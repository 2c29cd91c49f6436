"""Chooses the rows of each optimizer step, and divides them among ranks and micro-batches."""
