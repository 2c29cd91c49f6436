"""Start ranks, join them in a process group, watch them for failures, and stop them."""
