"""What is learnt: rows to tokens, tokens to a summed loss, outputs to metrics. Tasks know no strategy."""
