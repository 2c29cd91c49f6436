"""Files, text and hardware, with no knowledge of training."""
