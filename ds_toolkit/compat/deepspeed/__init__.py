"""Workarounds for DeepSpeed."""
