"""Read which tensors a transformers model keeps in fp32, which only private names say."""

from typing import Any

import torch
from transformers.core_model_loading import build_glob_alternation


def names_loaded_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """The tensors that `from_pretrained` loads in fp32 when it is asked for `dtype`."""
    patterns = list(model._get_dtype_plan(dtype))
    if not patterns:
        return set()
    expression = build_glob_alternation([*patterns])[0]
    return {name for name in model.state_dict() if expression.search(name)}
