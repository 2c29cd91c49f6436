"""Runs the start-up checks in order. They test on made-up rows which optimisations are safe for the loaded model.

All ranks call these functions together. docs/checks.md lists the checks.
"""

from dataclasses import replace

from ds_toolkit.checks.decoding import check_shared_cache, require_exact_cache
from ds_toolkit.checks.images import check_images
from ds_toolkit.checks.lengths import check_isolation, check_long_pack, check_long_split
from ds_toolkit.checks.loss import check_loss
from ds_toolkit.checks.packing import check_packing, check_sharing, prefix_cache_fault, without_packing
from ds_toolkit.checks.requirements import (
    require_causal,
    require_independent_rows,
    require_reward_model,
    require_usual_balancing_loss,
)
from ds_toolkit.checks.runner import ProbeRunner
from ds_toolkit.errors import UserError
from ds_toolkit.models.inspect.noise import draws_noise
from ds_toolkit.ops.loss.fused_loss import fusion_disabled_reason
from ds_toolkit.tasks.parts.balancing import Balanced
from ds_toolkit.tasks.parts.fast_paths import NOT_PACKED, FastPaths
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.task import Task


def check_model(runner: ProbeRunner) -> FastPaths:
    """Run the start-up checks on short rows, and return which optimisations leave the model's results unchanged.

    Raise `UserError` if the toolkit cannot train the model correctly at all.
    """
    task, runner = runner.task, runner.with_paths(FastPaths())
    if task.generates:
        runner = check_loss(runner)
    if task.trains_reward_model:
        require_reward_model(runner)
    elif task.is_causal:
        require_causal(runner)
    if task.has_tokens and not (task.generates or task.trains_reward_model):
        require_independent_rows(runner, runner.outputs, lambda row: runner.outputs([row]))
    if isinstance(task.objective, Balanced):
        require_usual_balancing_loss(runner)
    if task.can_pack:
        runner = check_packing(runner)
    if task.is_causal:
        runner = check_sharing(runner)
    if task.encoder.images:
        runner = check_images(runner, task.encoder.images)
    if task.is_causal and task.generates:
        runner = check_shared_cache(runner)
    if task.sampling and not runner.model.paths.shares_cache:
        require_exact_cache(runner)
    return runner.model.paths


def check_training(runner: ProbeRunner, cache_disabled_reason: str | None) -> FastPaths:
    """Run the checks that only a model to be trained needs: whether it draws noise, and can use the prefix cache.

    `cache_disabled_reason` is set if the job rules out the prefix cache. Raise `UserError` if the model has noise and
    the task needs deterministic outputs.
    """
    task, paths = runner.task, runner.model.paths
    # Ask all ranks, because a pipeline stage sees only the random numbers that its own blocks draw.
    is_noisy = not runner.comparison.on_all_ranks(not has_noise(runner))
    if is_noisy and task.is_deterministic:
        raise UserError(
            f"{task.name} compares outputs, and this model draws random numbers in training that could not be "
            "turned off. Add --disable_dropout, or turn that noise off in its config.json."
        )
    # With --share_prefixes, the user accepts that rows share their noise.
    paths = replace(paths, is_noisy=is_noisy and not task.settings.share_prefixes)
    if not task.is_causal:
        return paths
    reason = cache_disabled_reason
    if not paths.is_on("shared_prefixes"):
        reason = "no prefixes are shared"
    elif is_noisy:
        reason = "a cached prefix runs twice, and would get other dropout or noise each time"
    return paths.with_reason("prefix_cache", reason or prefix_cache_fault(runner))


def check_lengths(runner: ProbeRunner, longest: int, tokens: int) -> FastPaths:
    """Test the model at the run's real sizes, and return the optimisations that are still safe to use.

    `longest` is the length of the longest row, and `tokens` is the size of the largest packed micro-batch.
    """
    if not runner.task.has_tokens:
        return runner.model.paths
    check_long_split(runner, longest)
    return check_long_pack(check_isolation(runner, longest), longest, tokens).model.paths


def shared_with_teacher(runner: ProbeRunner, teacher: FastPaths) -> FastPaths:
    """Return the optimisations that both the student and the `teacher` can use, because they read the same batches.

    Packing and prefix sharing are turned off if the teacher cannot use them. `isolation_length`, above which a row must
    run in a batch alone, becomes the lower of the two models' values.
    """
    reasons = teacher.disabled_reasons
    if runner.model.paths.packs and not teacher.packs:
        runner = without_packing(runner, f"in the teacher, {reasons['packed_rows']}")
    if runner.model.paths.is_on("shared_prefixes") and reasons["shared_prefixes"]:
        runner = runner.with_reason("shared_prefixes", f"in the teacher, {reasons['shared_prefixes']}")
    lengths = filter(None, (runner.model.paths.isolation_length, teacher.isolation_length))
    return replace(runner.model.paths, isolation_length=min(lengths, default=None))


def has_noise(runner: ProbeRunner) -> bool:
    """Whether a forward pass in training mode draws random numbers on this rank, as dropout does.

    The test runs only if the task needs a deterministic model, or if rows share their prefixes. In any
    other case the answer does not matter, and the result is false.
    """
    task = runner.task
    if not (task.is_deterministic or runner.model.paths.is_on("shared_prefixes")):
        return False
    batch = runner.collate([task.encoder.probe_row(4)])
    return draws_noise(runner.model.module, lambda: runner.loss(batch))


def describe_fast_paths(task: Task, model: LoadedModel) -> dict[str, str | None]:
    """Report which optimisations, such as packing or the fused loss, the run has used so far.

    The result maps each optimisation's name to the reason why it is off, or to None if it is in use.
    """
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
    if "shared_cache" in reasons and not paths.packs:
        reasons["shared_cache"] = NOT_PACKED
    if task.teacher:
        reasons["fused_loss"] = "the kernel computes cross-entropy only"
    elif task.generates:
        reasons["fused_loss"] = (
            fusion_disabled_reason(model.device) if paths.is_on("chunked_loss") else "the loss is not chunked"
        )
    return reasons
