"""Generate a DeepSpeed config from a strategy, or read one from a user's file. Nothing here imports torch."""
