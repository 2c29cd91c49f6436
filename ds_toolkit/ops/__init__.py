"""Faster or leaner operations, applied to stock models from outside."""
