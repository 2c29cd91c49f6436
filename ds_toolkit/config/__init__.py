"""Settings and strategies as plain data. Nothing here imports torch."""
