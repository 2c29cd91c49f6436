"""Finding out a model's structure, mostly without its weights."""
