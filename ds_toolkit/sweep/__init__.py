"""Searches for the best values of some of `train`'s flags. Importing this package does not import torch."""
