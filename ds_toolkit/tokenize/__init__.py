"""Turns examples into tokens, using chat templates, prompt formats and image processors."""
