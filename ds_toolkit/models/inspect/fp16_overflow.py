"""List the model families whose published weights are reported to overflow in fp16. docs/gpus.md cites the reports."""

from typing import Any

# A model type belongs to a family if it is one of these, or one of them followed by "_", such as "gemma3_text".
_FAMILIES = {
    "T5": ("t5", "mt5", "umt5", "longt5"),
    "Gemma 2": ("gemma2",),
    "Gemma 3": ("gemma3", "gemma3n"),
    "Gemma 4": ("gemma4",),
    "GLM-4": ("glm4",),
    "gpt-oss": ("gpt_oss",),
    "Qwen3-MoE": ("qwen3_moe",),
    "Qwen3.5": ("qwen3_5",),
}


def known_overflow(config: Any) -> str | None:
    """Return a clause saying that the model's family is known to overflow in fp16, or None for any other model.

    The submodels of a composite model count too, such as the Gemma 2 decoder in PaliGemma 2.
    """
    for family, kinds in _FAMILIES.items():
        if any(f"{config.model_type}_".startswith(f"{kind}_") for kind in kinds):
            return f"models of the {family} family are known to overflow in fp16"
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return next(filter(None, (known_overflow(part) for part in parts if hasattr(part, "model_type"))), None)
