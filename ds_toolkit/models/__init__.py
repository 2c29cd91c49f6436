"""Building stock models, and the speed-ups applied to them from outside."""
