"""Workarounds for libraries: every patch of a library and every use of a private name, each with its reason."""
