"""Refuse LoRA on a mixture of experts under peft 0.21, because that version adapts the wrong layers.

In transformers 5, a layer's experts are fused into single tensors, so peft converts targets such as `down_proj` from
modules to parameters. peft 0.21 then silently leaves out the dense layers and shared experts that have the same names,
as in DeepSeek-V3. It also applies a target that names one block's experts to all blocks. peft 0.22 does neither.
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
