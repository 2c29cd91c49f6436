"""Which layers DeepSpeed's AutoTP shards: those in the model's own plan. Embeddings and the head stay whole."""

import re
from typing import Any

from peft.tuners import lora
from torch import nn

from ds_toolkit.config.exclusions import NO_TENSOR_PLAN, TENSORS, refuse_conflicts
from ds_toolkit.errors import UserError
from ds_toolkit.models.load.build import base_model

# By style: AutoTP's partition, and the matrix of an adapter that is cut like the layer. Its other matrix stays whole,
# and gets a whole gradient from the cut one's own sum over the ranks.
_PARTITIONS = {"colwise": ("column", "lora_B"), "rowwise": ("row", "lora_A")}
# A norm that all heads share. Each rank applies it to its own, so its gradient is a sum over the ranks.
_SHARED = "replicated_with_grad_allreduce"


def _plan(config: Any) -> dict[str, str]:
    plan = (config.base_model_tp_plan or {}).items()
    return {r".*\." + re.escape(name).replace(r"\*", r"\d+"): style for name, style in plan if "embedding" not in style}


def planned_styles(config: Any) -> dict[str, str]:
    """How the model's own plan cuts its layers and their adapters, by a pattern of their paths."""
    cut = {pattern: style for pattern, style in _plan(config).items() if style in _PARTITIONS}
    return {rf"{each}(\.base_layer|\.{_PARTITIONS[style][1]}\.\w+)?": style for each, style in cut.items()}


def partition_config(adapted: Any, size: int) -> dict[str, Any]:
    """AutoTP's `partition_config` for a meta model with any adapter, unless sharding it would not be exact."""
    model = base_model(adapted)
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

    styles = {path: plan[each] for path, _ in model.named_modules() for each in plan if re.fullmatch(each, path)}
    sharded = [path for path, style in styles.items() if style != _SHARED]
    if not sharded or not all(_is_plain(model.get_submodule(path)) for path in sharded):
        raise refuse("its plan does not name plain linear layers, with at most a plain LoRA adapter")
    # Between a column layer and its row layer each rank sees its own heads only, and would learn a weight there apart.
    for parent in {path.rpartition(".")[0] for path in sharded}:
        for name, _ in model.get_submodule(parent).named_parameters(prefix=parent):
            if not name.startswith(tuple(f"{path}." for path in styles if path.startswith(parent))):
                raise refuse(f"{name} lies between sharded layers")
    cuts = planned_styles(config)
    specs: list[dict[str, Any]] = [
        {"patterns": [rf"{each}\.weight$" for each in cuts if cuts[each] == style], "partition_type": kind}
        for style, (kind, _) in _PARTITIONS.items()
    ]
    if shared := [rf"{each}\.\w+$" for each in plan if plan[each] == _SHARED]:
        specs.append({"patterns": shared, "partition_type": "skip", "grad_allreduce": True})
    return {"use_default_specs": False, "layer_specs": specs}


def _is_plain(layer: nn.Module) -> bool:
    if type(layer) is lora.Linear:
        return not layer.lora_variant and type(layer.base_layer) is nn.Linear
    return type(layer) is nn.Linear
