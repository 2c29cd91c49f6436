"""The version of the toolkit. It has a module of its own, so that reading it imports nothing else of the package."""

__version__ = "0.1.0"
