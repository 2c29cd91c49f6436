"""Which layers DeepSpeed's AutoTP shards: those in the model's own plan. Embeddings and the head stay whole."""

import re
from typing import Any

from torch import nn

from ds_toolkit.errors import UserError

_PARTITIONS = {"colwise": "column", "rowwise": "row"}


def planned_styles(config: Any) -> dict[str, str]:
    """How the model's own plan shards its layers, by a pattern of their paths."""
    plan = (config.base_model_tp_plan or {}).items()
    return {r".*\." + re.escape(name).replace(r"\*", r"\d+"): style for name, style in plan if "embedding" not in style}


def partition_config(model: Any, size: int) -> dict[str, Any]:
    """AutoTP's `partition_config` for a meta model, unless sharding it would not be exact."""
    config = model.config

    def refuse(reason: str) -> UserError:
        return UserError(
            f"{type(model).__name__} cannot run tensor-parallel: {reason}. Use --strategy pipeline or zero3."
        )

    plan = planned_styles(config)
    if not plan:
        raise refuse("transformers has no tensor-parallel plan for it")
    if other := sorted(set(plan.values()) - _PARTITIONS.keys()):
        raise refuse(f"its plan needs {', '.join(other)}, and only plain column and row shards are supported")
    for name in ("num_attention_heads", "num_key_value_heads"):
        if (getattr(config, name, None) or size) % size:
            raise UserError(f"The model's {name} is {getattr(config, name)}. Give a --tensor_parallel that divides it.")

    sharded = {path for path, _ in model.named_modules() if any(re.fullmatch(pattern, path) for pattern in plan)}
    if not sharded or any(type(model.get_submodule(path)) is not nn.Linear for path in sharded):
        raise refuse("its plan does not name plain linear layers")
    # Between a column layer and its row layer each rank sees its own heads only, and would learn a weight there apart.
    for parent in {path.rpartition(".")[0] for path in sharded}:
        for name, _ in model.get_submodule(parent).named_parameters(prefix=parent):
            if name.rpartition(".")[0] not in sharded:
                raise refuse(f"{name} lies between sharded layers")
    patterns = {style: [rf"{each}\.weight$" for each in plan if plan[each] == style] for style in _PARTITIONS}
    specs = [{"patterns": patterns[style], "partition_type": kind} for style, kind in _PARTITIONS.items()]
    return {"use_default_specs": False, "layer_specs": specs}
