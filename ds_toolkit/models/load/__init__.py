"""Loading a model: its weights, its new layers and its adapter."""
