"""Implement `ds-toolkit generate`, which runs many prompts on many devices, and `ds-toolkit chat`."""
