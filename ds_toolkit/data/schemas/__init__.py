"""Recognises what a file's columns mean, and returns a `RowSchema` that builds examples from them."""
