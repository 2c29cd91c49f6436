"""Prepare a run: start the rank, tokenise the data, load the model and build the trainer."""
