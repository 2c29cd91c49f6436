"""Refuse LoRA on a mixture of experts under peft 0.21, which adapts other layers there than peft 0.22 does.

In transformers 5, a mixture's experts are fused tensors, so peft converts targets such as `down_proj` from modules to
parameters. peft 0.21 then silently leaves out the dense layers and shared experts that have those names, as in
DeepSeek-V3. It also applies a target that names one block's experts to all blocks.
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
