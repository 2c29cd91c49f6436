"""Find a lack of memory before the first step, and recover from out-of-memory errors."""
