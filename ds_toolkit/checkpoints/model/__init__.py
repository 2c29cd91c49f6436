"""Writing a finished model or adapter, and checking the files."""
