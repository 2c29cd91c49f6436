"""What a model's folder holds besides its weights, its config and its tokenizer."""
