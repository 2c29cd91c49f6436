"""Recording what a forward and backward pass allocates, on fake tensors."""
