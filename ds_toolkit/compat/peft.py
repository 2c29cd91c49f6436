"""Refuse LoRA on a mixture of experts under peft 0.21, because that version adapts the wrong layers.

transformers 5 stacks a layer's experts in single tensors. peft therefore treats a target such as `down_proj` as the
name of a parameter, not of a module. peft 0.21 makes two mistakes there, which 0.22 corrects. First, it silently skips
ordinary layers called `down_proj`, such as DeepSeek-V3's dense layers and shared experts. Second, if a target names the
experts of one block, it adapts the experts of all blocks.
"""

import peft
from torch import nn

from ds_toolkit.errors import UserError


def require_peft_for_experts(model: nn.Module) -> None:
    if peft.__version__.startswith("0.21.") and any(path.endswith(".experts") for path, _ in model.named_modules()):
        raise UserError(
            f"peft {peft.__version__} can put LoRA on the wrong layers of a mixture of experts. Upgrade with "
            '`pip install "peft>=0.22"`.'
        )
