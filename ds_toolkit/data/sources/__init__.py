"""Finding and opening the files and datasets that flags name."""
