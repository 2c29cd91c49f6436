"""From tokenised rows to the micro-batches of each step."""
