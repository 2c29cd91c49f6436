"""Work around faults of peft."""

from contextlib import AbstractContextManager
from typing import Any

import peft
from peft.tuners.lora import dora
from torch import nn

from ds_toolkit.compat.patching import patched
from ds_toolkit.errors import UserError

_stock_weight_of = dora.dequantize_module_weight


def traceable_dora(plain_layers: tuple[type, ...]) -> AbstractContextManager[Any]:
    """Let DoRA read the weight of a layer of one of these classes directly, inside the `with` block.

    peft first asks whether the weight is quantised, in a way that `torch.compile` cannot trace. Each adapted layer
    would then break the block's graph, and a model with many shapes of layers would exceed the limit on graphs.
    """

    def weight_of(layer: Any) -> Any:
        return layer.weight if type(layer) in plain_layers else _stock_weight_of(layer)

    return patched(dora, "dequantize_module_weight", weight_of)


def require_peft_for_experts(model: nn.Module) -> None:
    """Refuse LoRA on a mixture of experts under peft 0.21, because that version adapts the wrong layers.

    transformers 5 stacks a layer's experts in single tensors. peft therefore treats a target such as `down_proj` as the
    name of a parameter, not of a module. peft 0.21 makes two mistakes there, which 0.22 corrects. First, it silently
    skips ordinary layers called `down_proj`, such as DeepSeek-V3's dense layers and shared experts. Second, if a target
    names the experts of one block, it adapts the experts of all blocks.
    """
    if peft.__version__.startswith("0.21.") and any(path.endswith(".experts") for path, _ in model.named_modules()):
        raise UserError(
            f"peft {peft.__version__} can put LoRA on the wrong layers of a mixture of experts. Upgrade with "
            '`pip install "peft>=0.22"`.'
        )
