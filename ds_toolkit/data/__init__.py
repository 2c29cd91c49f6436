"""From files to the micro-batches of each step."""
