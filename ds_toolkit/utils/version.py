"""The version of the toolkit. This separate module lets other code read the version without importing anything else."""

__version__ = "0.1.0"
