"""The Python interface: `Model` and `generate`, and the ranks that work for them."""
