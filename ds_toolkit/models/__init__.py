"""Open, inspect and load unmodified Hugging Face models, with their heads, adapters and 4-bit weights."""
