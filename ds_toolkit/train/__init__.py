"""Run training steps, evaluation and saving around the Hugging Face Trainer.

This package works for any task (SFT, DPO and so on), and imports no particular one.
"""
