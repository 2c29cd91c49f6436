"""Refuse the LoRA targets that peft 0.21 applies to the wrong layers of a mixture of experts.

In transformers 5, a mixture's experts are fused tensors, so peft converts targets such as `down_proj` from modules to
parameters. Models like DeepSeek-V3 also have linear layers of those names, in dense blocks and shared experts. peft
0.22 adapts those layers too. peft 0.21 silently leaves them out, and adapts the routed experts in their place.
"""

import copy
from typing import Any

import peft
from peft.tuners.tuners_utils import _maybe_include_all_linear_layers, check_target_module_exists
from peft.utils import transformers_weight_conversion
from torch import nn

from ds_toolkit.errors import UserError


def refuse_dropped_lora_targets(model: nn.Module, config: Any) -> None:
    """Refuse an adapter's config if peft 0.21 would leave out a linear layer that the config targets."""
    if not (peft.__version__.startswith("0.21.") and isinstance(config, peft.LoraConfig) and config.target_modules):
        return
    requested = _maybe_include_all_linear_layers(copy.deepcopy(config), model)
    converted = copy.deepcopy(config)
    transformers_weight_conversion.convert_peft_config_for_transformers(converted, model, conversions=None)
    # Unless the model is a mixture, the conversion has left "all-linear" as it was. This resolves it in place.
    _maybe_include_all_linear_layers(converted, model)
    for path, layer in model.named_modules():
        is_targeted = isinstance(layer, nn.Linear) and check_target_module_exists(requested, path)
        if is_targeted and not check_target_module_exists(converted, path):
            raise UserError(
                f"peft {peft.__version__} would leave {path} without LoRA, because it applies that target only to the "
                'routed experts. Upgrade with `pip install "peft>=0.22"`.'
            )
