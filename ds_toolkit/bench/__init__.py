"""Benchmark the training strategies, such as DDP and ZeRO-3, against each other on the same model and rows."""
