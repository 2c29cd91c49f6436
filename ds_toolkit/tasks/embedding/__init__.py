"""The task that trains sentence embedding models, with the losses of sentence-transformers."""
