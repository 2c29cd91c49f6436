"""Workarounds for libraries. Each has its reason here, and a test in tests/test_compat.py."""
