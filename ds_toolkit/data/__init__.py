"""Reads data files, recognises their columns, and caches their rows as tokens."""
