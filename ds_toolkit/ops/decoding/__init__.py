"""Decoding: sample or greedily generate tokens from a decoder. docs/sampler.md describes the method."""
