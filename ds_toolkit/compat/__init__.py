"""Workarounds for libraries. Each has its reason here, and a test in tests/compat/test_compat.py."""
