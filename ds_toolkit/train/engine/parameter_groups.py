"""Adjust the optimizer's parameter groups, of which the Trainer makes two: one with weight decay and one without."""

from typing import Any

from ds_toolkit.errors import UserError
from ds_toolkit.models.load.build import base_model
from ds_toolkit.models.unreached import unreached_modules
from ds_toolkit.parallel.experts import expert_group
from ds_toolkit.train.engine.rank_model import RankModel


def exempt_from_decay(model: RankModel, weight_decay: float) -> set[Any]:
    """Return the parameters that must get no weight decay, although the stock Trainer might decay them.

    The parameters of norm layers are always included. If the run uses DeepSpeed or has images, parameters that no
    forward pass uses are included too.
    """
    job = model.job
    # The Trainer recognises norms by a few parameter names, and would decay a norm that is called `norm_f`.
    norms = [module for module in model.module.modules() if type(module).__name__.endswith("Norm")]
    exempt = {parameter for norm in norms for parameter in norm.parameters(recurse=False)}
    if weight_decay and job.task.has_tokens and (job.strategy.uses_deepspeed or job.source.processor):
        # PyTorch skips a parameter that has no gradient. ZeRO gives it a gradient of zeros, and would decay it.
        images = job.task.encoder.images
        inputs = dict(images.call([images.blank_row["images"]])) if images else None
        paths = unreached_modules(job.source, job.settings.trust_remote_code, inputs)
        unreached = (module for path, module in base_model(model.network).named_modules() if path in paths)
        exempt.update(parameter for module in unreached for parameter in module.parameters())
    return exempt


def regroup(optimizer: Any, model: RankModel) -> None:
    """Move LoRA+'s B matrices, and expert-parallel experts, into separate parameter groups of the optimizer.

    Call this before the optimizer's first step.
    """
    job = model.job
    if model.stage and not all(job.world.gather(any(group["params"] for group in optimizer.param_groups))):
        raise UserError(
            "Some stage has nothing to train. Let --lora_target_modules name layers of every block, or use "
            "--strategy zero3."
        )
    if ratio := job.settings.loraplus_lr_ratio:
        # Select by name. peft's own grouping also looks at the number of dimensions, which is always 1 under ZeRO-3.
        named = model.network.named_parameters()
        moved = {parameter for name, parameter in named if ".lora_B." in name or ".lora_embedding_B." in name}
        _move_to_new_groups(optimizer, moved, {"lr": ratio * optimizer.param_groups[0]["lr"], "lr_ratio": ratio})
    if job.strategy.shards_experts:
        _move_to_new_groups(optimizer, *expert_group(model.network, job.strategy.expert_size))


def _move_to_new_groups(optimizer: Any, moved: set[Any], options: dict[str, Any]) -> None:
    groups = optimizer.param_groups
    kept = [group | {"params": [weight for weight in group["params"] if weight not in moved]} for group in groups]
    new = [group | {"params": [weight for weight in group["params"] if weight in moved]} | options for group in groups]
    # Drop empty groups now. DeepSpeed would drop them later, when the scheduler has stored each group's rate by index.
    groups[:] = [group for group in kept + new if group["params"]]
