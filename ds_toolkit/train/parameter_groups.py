"""The optimizer's groups beyond the Trainer's two: LoRA+'s faster matrices, and experts that are divided."""

from typing import Any

from torch import nn

from ds_toolkit.parallel.experts import expert_group
from ds_toolkit.train.job import Job


def regroup(optimizer: Any, model: nn.Module, job: Job) -> None:
    """Move the parameters that need other options into groups of their own, before the optimizer has any state."""
    if ratio := job.settings.loraplus_lr_ratio:
        # By name. peft's own grouping also goes by dimensions, of which ZeRO-3's parameters have one.
        apart = {each for name, each in model.named_parameters() if ".lora_B." in name or ".lora_embedding_B." in name}
        options = {"lr": ratio * optimizer.param_groups[0]["lr"], "lr_ratio": ratio}
    elif job.strategy.shards_experts:
        apart, options = expert_group(model, job.strategy.expert_size)
    else:
        return
    groups = [
        group
        | {"params": [each for each in group["params"] if (each in apart) == is_apart]}
        | (options if is_apart else {})
        for is_apart in (False, True)
        for group in optimizer.param_groups
    ]
    # DeepSpeed drops empty groups, after the scheduler has noted each one's rate by its place.
    optimizer.param_groups[:] = [group for group in groups if group["params"]]
