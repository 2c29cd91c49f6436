"""Read and write the files of a model's folder other than its weights, its config and its tokenizer."""
