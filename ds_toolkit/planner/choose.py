"""Rank the strategies that can run on the given devices, and choose the best for --strategy auto.

Before the ranking, each strategy gets the micro-batch size and the memory-saving options that suit it best.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ds_toolkit.compat.deepspeed import native_ops
from ds_toolkit.config.parallelism import with_split
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS, Strategy
from ds_toolkit.errors import UserError
from ds_toolkit.planner.budget import SPEED_TIE
from ds_toolkit.planner.predict import Candidate, Planner, UntraceableError
from ds_toolkit.planner.tune import checkpointing_flags, describe_checkpointing, ranked, tune, without_tuning
from ds_toolkit.utils import words

# The flags that the planner may set, unless the user has set them.
TUNABLE_FLAGS = {
    *("per_device_train_batch_size", "micro_batch_tokens"),
    *("selective_checkpointing", "activation_checkpointing", "tiled_mlp", "activation_offloading"),
}
# The tunable flags that are tried only if nothing else fits, each with its description for messages.
LONG_ROW_FLAGS = {"tiled_mlp": "tiled MLPs", "activation_offloading": "offloaded activations"}
# The most pipeline stages that are considered, and how many of the deepest pipelines are tried.
_MOST_STAGES, _PIPELINES_TRIED = 16, 3


def layouts(planner: Planner) -> Iterator[Strategy]:
    """Yield the strategies (DDP, ZeRO, pipelines and so on) that can run on the planner's devices, simplest first."""
    cluster, count = planner.cluster, len(planner.cluster.devices)
    settings, sharded = planner.job.settings, [PRESETS[f"zero{stage}"] for stage in (1, 2, 3)]
    if (settings.expert_parallel or 1) > 1:
        with_offload = [*sharded, *(preset for preset in PRESETS.values() if preset.offloads)]
        yield from (replace(preset, expert_size=settings.expert_parallel or 1) for preset in with_offload)
        return
    if (size := settings.sequence_parallel or 1) > 1:
        unsplit = (preset for preset in PRESETS.values() if preset.data_parallel and not preset.is_split)
        yield from (replace(preset, sequence_size=size) for preset in unsplit)
        return
    yield from (PRESETS["single"], PRESETS["ddp"], *sharded) if count > 1 else (PRESETS["single"],)
    if not settings.expert_parallel and (size := planner.largest_expert_size()) > 1:
        yield from (replace(preset, expert_size=size) for preset in sharded)
    sizes = [size for size in range(2, min(count, _MOST_STAGES) + 1) if count % size == 0]
    yield from (replace(PRESETS["pipeline"], group_size=size) for size in sizes[-_PIPELINES_TRIED:])
    config = planner.job.source.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 0)
    # Tensor parallelism only serves to save memory, so try just the widest group that stays within a node.
    widths = [size for size in sizes if cluster.per_node % size == 0 and heads % size == 0]
    if widths and not planner.job.is_model_given:
        yield replace(PRESETS["tp"], group_size=widths[-1])
    yield from (preset for preset in PRESETS.values() if preset.offloads)
    if 1 < cluster.per_node <= _MOST_STAGES:
        in_process = {"zero_stage": 0, "data_parallel": cluster.nodes > 1} if cluster.on_gpus else {}
        yield replace(PRESETS["mp"], group_size=cluster.per_node, **in_process)  # type: ignore[arg-type]


def _with_long_row_options(planner: Planner, candidates: list[Candidate]) -> list[Candidate]:
    """If none of the ranked `candidates` fits in memory, add options that save activation memory, and rank again.

    First, the ZeRO-3 candidates are also tried with sequence parallelism. Then tiled MLPs are turned on, and after that
    activation offloading too. An option that the user has set is not changed.
    """
    if candidates[0].fits:
        return candidates
    found = list(candidates)
    for candidate in candidates:
        strategy, settings = candidate.strategy, without_tuning(planner, candidate)
        # ZeRO-3 leaves the most memory for activations, so sequence parallelism is tried only with ZeRO-3.
        if strategy.shards_parameters and not candidate.is_hopeless and settings.sequence_parallel is None:
            for size in planner.sequence_sizes():
                with suppress(UserError):
                    found.append(tune(planner, replace(strategy, sequence_size=size), settings))
    for index, candidate in enumerate(found):
        settings = without_tuning(planner, candidate)
        # Pipelines and tensor parallelism are skipped: each would need new traces, and keeps whole rows on a device.
        may_help = not (candidate.is_hopeless or candidate.strategy.is_split)
        for flag in LONG_ROW_FLAGS:
            if may_help and flag not in settings.given and not found[index].fits:
                with suppress(UserError):
                    found[index] = tune(planner, candidate.strategy, settings.updated({flag: True}))
                    settings = settings.updated({flag: True})
    return ranked(found)


def rank_strategies(
    planner: Planner, settings: Settings, strategies: list[Strategy]
) -> tuple[list[Candidate], dict[str, str]]:
    """Predict the job under each strategy, and return the predictions, best first, and a dict of refusals.

    The dict maps the name of each strategy that cannot run this job to the error message that says why.
    """
    candidates, refusals = [], dict[str, str]()
    for strategy in strategies:
        try:
            candidates.append(tune(planner, strategy, settings))
        except UserError as error:
            if isinstance(error, UntraceableError) and not candidates:
                raise
            refusals.setdefault("--expert_parallel" if strategy.shards_experts else strategy.name, str(error))
    accepted = {"--expert_parallel" if found.strategy.shards_experts else found.strategy.name for found in candidates}
    if not candidates:
        raise UserError(next(iter(refusals.values())))
    refusals = {name: reason for name, reason in refusals.items() if name not in accepted}
    return _with_long_row_options(planner, ranked(candidates)), refusals


def title(candidate: Candidate) -> str:
    """Return a candidate's name in reports, such as "zero3 sp2" or "pipeline 4x2" (stages x replicas)."""
    strategy, size = candidate.strategy, candidate.strategy.group_size
    if strategy.shards_experts:
        return f"{strategy.name} ep{strategy.expert_size}"
    if strategy.splits_tokens:
        return f"{strategy.name} sp{strategy.sequence_size}"
    return f"{strategy.name} {size}x{candidate.devices // size}" if strategy.is_split else strategy.name


def choose_automatically(planner: Planner, tunes: bool = True) -> tuple[Candidate, str]:
    """Choose the strategy for --strategy auto. Return the strategy's prediction, and a line that explains the choice.

    If `tunes` is false, the planner does not change checkpointing, tiled MLPs, activation offloading or
    --micro_batch_tokens.
    """
    settings, count = planner.job.settings, len(planner.cluster.devices)
    if not tunes:
        settings = replace(settings, given=settings.given | (TUNABLE_FLAGS - {"per_device_train_batch_size"}))
    plain = tune(planner, with_split(PRESETS["ddp" if count > 1 else "single"], settings), settings)
    plain_fits = plain.fits_at_full_speed and checkpointing_flags(plain.settings) == checkpointing_flags(settings)

    def is_worth_trying(strategy: Strategy) -> bool:
        if strategy.is_split and getattr(settings, strategy.size_flag) == 1:
            return False
        if strategy.offloads or strategy.shards_tensors:
            # Offloading and tensor parallelism only save memory, so they are tried only if plain DDP or a single device
            # does not fit. Offloading also needs a compiler for its ops, and NVMe needs a path.
            can_offload = bool(native_ops.compiler()) and (bool(settings.nvme_path) or not strategy.uses_nvme)
            return not plain_fits and (can_offload or not strategy.offloads)
        # Naive model parallelism is never faster than the pipeline.
        return not strategy.is_naive and (strategy.data_parallel or count == 1)

    best = rank_strategies(planner, settings, list(filter(is_worth_trying, layouts(planner))))[0][0]
    need = f"{words.size(best.needed_bytes + best.allowance_bytes)} of {words.size(best.capacity_bytes)} per device"
    changes = [f"micro-batches of {best.token_budget:,} tokens"] if best.is_budget_lowered else []
    if checkpointing_flags(best.settings) != checkpointing_flags(settings):
        changes.append(describe_checkpointing(best.settings))
    changes += [
        text for flag, text in LONG_ROW_FLAGS.items() if getattr(best.settings, flag) != getattr(settings, flag)
    ]
    reason = f"auto chose {title(best)}{' and'.join(f' with {change}' for change in changes)}: "
    reason += f"the fastest that is predicted to fit, in {need}" if best.fits else f"the nearest to fitting, in {need}"
    if not plain_fits and best.strategy != plain.strategy:
        reason += f"; {plain.strategy.name} does not fit with the given options"
    alone = tune(planner, PRESETS["single"], replace(settings, expert_parallel=None, sequence_parallel=None))
    if count > 1 and alone.fits and alone.tokens_per_second > (1 + SPEED_TIE) * best.tokens_per_second:
        reason += f". One device would be about {alone.tokens_per_second / best.tokens_per_second:.1f}x as fast"
    return best, reason + "."
