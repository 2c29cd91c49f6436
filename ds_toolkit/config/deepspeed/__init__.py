"""DeepSpeed JSON: generated from a strategy, or read from a user's file. Nothing here imports torch."""
