"""Hands a model over to an inference server, and checks on real rows that the server answers as the model did."""
