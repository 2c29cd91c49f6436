"""Workarounds for torch and Triton."""
