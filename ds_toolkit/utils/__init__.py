"""General helpers for files, text and hardware. These modules import none of the toolkit's training code."""
