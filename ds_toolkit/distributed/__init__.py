"""Ranks: starting them, joining them in a group, watching and stopping them."""
