"""Record what a forward and backward pass allocates, by running it on fake tensors."""
