"""Tell DeepSpeed's AutoTP to shard the layers in the model's `base_model_tp_plan`.

The embeddings and the output head are not sharded.
"""

import re
from typing import Any

from peft.tuners import lora
from torch import nn

from ds_toolkit.config.exclusions import NO_TENSOR_PLAN, TENSORS, refuse_conflicts
from ds_toolkit.errors import UserError
from ds_toolkit.models.load.build import base_model

# For each sharding style in transformers' `base_model_tp_plan`: AutoTP's partition type, and the LoRA matrix that is
# sharded like the layer. The other LoRA matrix is replicated, and gets its full gradient through the sharded matrix's
# all-reduce.
_PARTITIONS = {"colwise": ("column", "lora_B"), "rowwise": ("row", "lora_A")}
# The style of a norm that all heads share. Each rank applies it to its own heads, so its gradient is all-reduced.
_SHARED = "replicated_with_grad_allreduce"


def _plan(config: Any) -> dict[str, str]:
    plan = (config.base_model_tp_plan or {}).items()
    return {r".*\." + re.escape(name).replace(r"\*", r"\d+"): style for name, style in plan if "embedding" not in style}


def planned_styles(config: Any) -> dict[str, str]:
    """Return how the model's `base_model_tp_plan` shards each layer, as a dict from a regex to a style.

    The style is "colwise" or "rowwise". The regex matches the layer's module path. It also matches the path of the one
    LoRA matrix that is sharded along with the layer.
    """
    cut = {pattern: style for pattern, style in _plan(config).items() if style in _PARTITIONS}
    return {rf"{pattern}(\.base_layer|\.{_PARTITIONS[style][1]}\.\w+)?": style for pattern, style in cut.items()}


def partition_config(meta_model: Any, size: int) -> dict[str, Any]:
    """Return the `partition_config` that tells DeepSpeed's AutoTP how to shard a model over `size` ranks.

    `meta_model` is the model on the meta device, and may have a LoRA adapter. Raise a `UserError` if sharding would
    change the model's results.
    """
    model = base_model(meta_model)
    config = model.config

    def refuse(reason: str) -> UserError:
        return UserError(
            f"{type(model).__name__} cannot run tensor-parallel: {reason}. Use --strategy pipeline or zero3."
        )

    plan = _plan(config)
    if not plan:
        refuse_conflicts({TENSORS: TENSORS.name, NO_TENSOR_PLAN: f"a {config.model_type} model"})
    if other := sorted(set(plan.values()) - {*_PARTITIONS, _SHARED}):
        raise refuse(f"its plan needs {', '.join(other)}, and only plain column and row shards are supported")
    for name in ("num_attention_heads", "num_key_value_heads"):
        if (getattr(config, name, None) or size) % size:
            raise UserError(f"The model's {name} is {getattr(config, name)}. Give a --tensor_parallel that divides it.")

    styles = {
        path: plan[pattern] for path, _ in model.named_modules() for pattern in plan if re.fullmatch(pattern, path)
    }
    sharded = [path for path, style in styles.items() if style != _SHARED]
    if not sharded or not all(_is_plain(model.get_submodule(path)) for path in sharded):
        raise refuse("its plan does not name plain linear layers, with at most a plain LoRA adapter")
    # Between a column-parallel layer and its row-parallel layer, each rank sees only its own heads. An unsharded weight
    # there would be trained differently on each rank.
    for parent in {path.rpartition(".")[0] for path in sharded}:
        for name, _ in model.get_submodule(parent).named_parameters(prefix=parent):
            if not name.startswith(tuple(f"{path}." for path in styles if path.startswith(parent))):
                raise refuse(f"{name} lies between sharded layers")
    cuts = planned_styles(config)
    specs: list[dict[str, Any]] = [
        {"patterns": [rf"{pattern}\.weight$" for pattern in cuts if cuts[pattern] == style], "partition_type": kind}
        for style, (kind, _) in _PARTITIONS.items()
    ]
    if shared := [rf"{pattern}\.\w+$" for pattern in plan if plan[pattern] == _SHARED]:
        specs.append({"patterns": shared, "partition_type": "skip", "grad_allreduce": True})
    return {"use_default_specs": False, "layer_specs": specs}


def _is_plain(layer: nn.Module) -> bool:
    if type(layer) is lora.Linear:
        return not layer.lora_variant and type(layer.base_layer) is nn.Linear
    return type(layer) is nn.Linear
