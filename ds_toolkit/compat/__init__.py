"""Workarounds for libraries. Each has its reason here."""
