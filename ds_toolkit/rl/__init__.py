"""Reinforcement learning: sampling completions, and the functions and models that reward them."""
