"""The Python interface: `Model`, `generate`, and the worker ranks that run their calls."""
