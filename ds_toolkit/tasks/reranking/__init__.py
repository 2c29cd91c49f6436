"""Rerankers, or cross-encoders: models that read a query together with a candidate text, and score the pair."""
