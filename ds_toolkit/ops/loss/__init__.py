"""Losses on the output head that never hold the full logits."""
