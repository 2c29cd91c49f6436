"""What a model learns. A task composes an encoder, a collator and an objective, and knows no strategy."""
