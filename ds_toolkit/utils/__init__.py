"""Helpers for files, text and hardware. Nothing here knows about training."""
