"""The start-up checks in their order. They run made-up rows through the real model, and return its `FastPaths`.

All ranks call these functions together. docs/checks.md lists the checks.
"""

from dataclasses import replace

from ds_toolkit.checks.images import check_images
from ds_toolkit.checks.lengths import check_isolation, check_long_pack, check_long_split
from ds_toolkit.checks.loss import check_loss
from ds_toolkit.checks.packing import check_packing, check_sharing, without_packing
from ds_toolkit.checks.passes import Passes
from ds_toolkit.checks.requirements import (
    require_causal,
    require_exact_cache,
    require_independent_rows,
    require_reward_model,
    require_usual_balancing_loss,
)
from ds_toolkit.models.inspect.noise import draws_noise
from ds_toolkit.ops.loss.fused_loss import fusion_disabled_reason
from ds_toolkit.tasks.parts.fast_paths import NOT_PACKED, FastPaths
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.task import Task


def check_model(passes: Passes) -> FastPaths:
    """Refuse a model that cannot be trained exactly, and return the fast paths that are exact for it."""
    task, passes = passes.task, passes.with_paths(FastPaths())
    if task.generates:
        passes = check_loss(passes)
    if task.generates and task.is_causal:
        require_causal(passes)
    elif task.is_causal:
        require_reward_model(passes)
    elif task.has_tokens and not task.generates:
        require_independent_rows(passes, passes.outputs, lambda row: passes.outputs([row]))
    if task.settings.router_aux_loss_coef and task.settings.do_train is not False:
        require_usual_balancing_loss(passes)
    if task.can_pack:
        passes = check_packing(passes)
    if task.is_causal:
        passes = check_sharing(passes)
    if task.encoder.images:
        passes = check_images(passes, task.encoder.images)
    if task.sampling:
        require_exact_cache(passes, task.sampling)
    return passes.model.paths


def check_lengths(passes: Passes, longest: int, tokens: int) -> FastPaths:
    """Check the model again on rows of length `longest` and packs of size `tokens`, and return its fast paths."""
    if not passes.task.has_tokens:
        return passes.model.paths
    check_long_split(passes, longest)
    return check_long_pack(check_isolation(passes, longest), longest, tokens).model.paths


def shared_with_teacher(passes: Passes, teacher: FastPaths) -> FastPaths:
    """Keep only the fast paths that are exact for the teacher too, since both models read the same batches."""
    reasons = teacher.disabled_reasons
    if passes.model.paths.packs and not teacher.packs:
        passes = without_packing(passes, f"in the teacher, {reasons['packed_rows']}")
    if passes.model.paths.is_on("shared_prefixes") and reasons["shared_prefixes"]:
        passes = passes.with_reason("shared_prefixes", f"in the teacher, {reasons['shared_prefixes']}")
    lengths = filter(None, (passes.model.paths.isolation_length, teacher.isolation_length))
    return replace(passes.model.paths, isolation_length=min(lengths, default=None))


def has_noise(passes: Passes) -> bool:
    """Whether a training pass draws random numbers on this rank, as dropout does.

    The result is false, without a test, unless the task is causal and either needs a deterministic model or has shared
    prefixes on by default.
    """
    task = passes.task
    may_share_noise = passes.model.paths.is_on("shared_prefixes") and not task.settings.share_prefixes
    if not (task.is_causal and (task.is_deterministic or may_share_noise)):
        return False
    batch = passes.collate([task.encoder.probe_row(4)])
    return draws_noise(passes.model.module, lambda: passes.loss(batch))


def describe_fast_paths(task: Task, model: LoadedModel) -> dict[str, str | None]:
    """Map each of the task's fast paths to the reason why it has not been used so far, or to None if it has been."""
    paths, reasons = model.paths, dict(model.paths.disabled_reasons)
    if task.can_pack:
        reasons["packed_attention"] = (
            ("; ".join(sorted(model.attention_fallbacks)) or None) if paths.packs else NOT_PACKED
        )
        if not task.is_causal:
            reasons["shared_prefixes"] = "an encoder's tokens see those after them"
        elif not paths.packs:
            reasons["shared_prefixes"] = NOT_PACKED
        elif paths.is_noisy and paths.is_on("shared_prefixes"):
            reasons["shared_prefixes"] = "rows would share their dropout or other noise"
    if task.teacher:
        reasons["fused_loss"] = "the kernel computes cross-entropy only"
    elif task.generates:
        reasons["fused_loss"] = (
            fusion_disabled_reason(model.device) if paths.is_on("chunked_loss") else "the loss is not chunked"
        )
    return reasons
