"""Find out a model's structure, mostly without loading its weights."""
