"""Fine-tune Hugging Face models on DeepSpeed: any strategy, the same model."""

__version__ = "0.1.0"

__all__ = ["__version__"]
