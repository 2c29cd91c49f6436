"""Test before the first step whether a run fits in memory, and recover from out-of-memory errors."""
