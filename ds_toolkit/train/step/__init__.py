"""Run optimizer steps: build their micro-batches, update the weights, measure them, and stop cleanly between them."""
