"""Run training steps, evaluation and saving around the Hugging Face Trainer. Nothing here knows a concrete task."""
