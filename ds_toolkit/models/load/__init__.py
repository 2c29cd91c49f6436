"""Load a model's weights, initialise its new layers, and add its adapter."""
