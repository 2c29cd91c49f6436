"""Packed rows and shared prefixes in the recurrent and convolutional layers of hybrid models."""
