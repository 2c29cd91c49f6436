"""Finds and opens the files and datasets that the data flags name."""
