"""Workarounds for transformers, accelerate and peft."""
