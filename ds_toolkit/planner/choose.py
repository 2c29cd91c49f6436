"""Every strategy that the devices allow, each with its best options, ranked."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ds_toolkit.compat.deepspeed import native_ops
from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.parallelism import with_split
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS, Strategy
from ds_toolkit.errors import UserError
from ds_toolkit.planner.budget import ROOMY, TIE, fitted, with_first_budget
from ds_toolkit.planner.predict import Candidate, Predictor, UntraceableError
from ds_toolkit.utils import words

# Flags that a plan may set, unless the user has.
TUNED = {
    *("per_device_train_batch_size", "micro_batch_tokens"),
    *("activation_checkpointing", "tiled_mlp", "activation_offloading"),
}
# Those among them that are tried only where nothing else fits, with their words.
FOR_LONG_ROWS = {"tiled_mlp": "tiled MLPs", "activation_offloading": "offloaded activations"}
_MOST_STAGES, _LAYOUTS = 16, 3


def layouts(predictor: Predictor) -> Iterator[Strategy]:
    """The strategies that the devices allow, plainest first."""
    cluster, count = predictor.cluster, len(predictor.cluster.devices)
    settings, sharded = predictor.job.settings, [PRESETS[f"zero{stage}"] for stage in (1, 2, 3)]
    if (settings.expert_parallel or 1) > 1:
        with_offload = [*sharded, *(preset for preset in PRESETS.values() if preset.offloads)]
        yield from (replace(preset, expert_size=settings.expert_parallel or 1) for preset in with_offload)
        return
    if (size := settings.sequence_parallel or 1) > 1:
        unsplit = (preset for preset in PRESETS.values() if preset.data_parallel and not preset.is_split)
        yield from (replace(preset, sequence_size=size) for preset in unsplit)
        return
    yield from (PRESETS["single"], PRESETS["ddp"], *sharded) if count > 1 else (PRESETS["single"],)
    is_open = not (settings.expert_parallel or predictor.job.has_adapter)
    for size in predictor.expert_sizes()[-1:] if is_open else ():
        yield from (replace(preset, expert_size=size) for preset in sharded)
    sizes = [size for size in range(2, min(count, _MOST_STAGES) + 1) if count % size == 0]
    yield from (replace(PRESETS["pipeline"], group_size=size) for size in sizes[-_LAYOUTS:])
    config = predictor.job.source.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 0)
    # Its use is to save memory, so only the widest that stays within a node.
    widths = [size for size in sizes if cluster.per_node % size == 0 and heads % size == 0]
    if widths:
        yield replace(PRESETS["tp"], group_size=widths[-1])
    yield from (preset for preset in PRESETS.values() if preset.offloads)
    if 1 < cluster.per_node <= _MOST_STAGES:
        in_process = {"zero_stage": 0, "data_parallel": cluster.nodes > 1} if cluster.on_gpus else {}
        yield replace(PRESETS["mp"], group_size=cluster.per_node, **in_process)  # type: ignore[arg-type]


def tuned(predictor: Predictor, strategy: Strategy, settings: Settings) -> Candidate:
    """Predict a strategy as given, or if that does not fit, with smaller micro-batches or recomputation.

    Only options that the user left open are tried, and neither changes the result.
    """
    with_split(strategy, settings)
    settings = with_first_budget(predictor, settings)
    tried = [fitted(predictor, strategy, settings)]
    fits_as_given = tried[0].fits and tried[0].settings == settings
    may_recompute = not (settings.recomputes or settings.given & {"activation_checkpointing", "gradient_checkpointing"})
    if may_recompute and not fits_as_given:
        # Some models cannot recompute.
        with suppress(UntraceableError):
            tried.append(fitted(predictor, strategy, settings.updated({"activation_checkpointing": True})))
    return using_room(predictor, ranked(tried)[0], None)


def for_long_rows(predictor: Predictor, candidates: list[Candidate]) -> list[Candidate]:
    """The ranking, and where none of it fits, with the ways to long rows that the user left open.

    Those are tiled MLPs, then offloaded activations as well, and each with the tokens split over ranks.
    """
    if candidates[0].fits:
        return candidates
    found = list(candidates)
    # Sharded parameters leave activations the most room, so only they are tried with the tokens split.
    for each in (each for each in candidates if each.strategy.shards_parameters and not each.is_hopeless):
        for size in predictor.sequence_sizes() if each.settings.sequence_parallel is None else ():
            with suppress(UserError):
                found.append(tuned(predictor, replace(each.strategy, sequence_size=size), _untuned(predictor, each)))
    # Stages and tensor shards would each take traces of their own, and hold whole rows on every device.
    for at, each in ((at, each) for at, each in enumerate(found) if not (each.is_hopeless or each.strategy.is_split)):
        settings = _untuned(predictor, each)
        for flag in (flag for flag in FOR_LONG_ROWS if flag not in settings.given and not found[at].fits):
            with suppress(UserError):
                found[at] = tuned(predictor, each.strategy, settings.updated({flag: True}))
                settings = settings.updated({flag: True})
    return ranked(found)


def _untuned(predictor: Predictor, candidate: Candidate) -> Settings:
    """A candidate's settings with the micro-batch that was asked for, since other options may have room for it."""
    return candidate.settings.updated({"micro_batch_tokens": predictor.job.settings.micro_batch_tokens})


def using_room(predictor: Predictor, candidate: Candidate, template: Config | None) -> Candidate:
    """The candidate with the options that trade spare memory for time, where the user left them open."""
    settings = candidate.settings
    if (
        settings.value("reward_funcs")
        and candidate.strategy.shards_parameters
        and settings.value("ds3_gather_for_generation") is None
    ):
        # Otherwise every token gathers the model, so this is worth the last of the room.
        whole = predictor.predict(candidate.strategy, settings.updated({"ds3_gather_for_generation": True}), template)
        candidate = whole if whole.fits else candidate
    return _with_coalescing(predictor, candidate, template)


def _with_coalescing(predictor: Predictor, candidate: Candidate, template: Config | None) -> Candidate:
    """The candidate with one gradient exchange a step, if the user left that open and it has room and saves time."""
    strategy, settings = candidate.strategy, candidate.settings
    if settings.coalesce_grad_reduction is not None or not strategy.shards_gradients or strategy.offloads:
        return candidate
    if candidate.fill > ROOMY:
        return candidate
    other = predictor.predict(strategy, settings.updated({"coalesce_grad_reduction": True}), template)
    is_faster = other.tokens_per_second > (1 + TIE) * candidate.tokens_per_second
    return other if is_faster and other.fill <= ROOMY else candidate


def ranked(candidates: list[Candidate]) -> list[Candidate]:
    """Sort candidates: those that fit, fastest first, and then the others, nearest to fitting first."""
    fitting = [each for each in candidates if each.fits]
    order = []
    while fitting:
        pace = max(each.tokens_per_second for each in fitting) * (1 - TIE)
        order.append(fitting.pop(next(at for at, each in enumerate(fitting) if each.tokens_per_second >= pace)))
    return order + sorted(
        (each for each in candidates if not each.fits), key=lambda each: (each.fill, each.device_fill)
    )


def survey(
    predictor: Predictor, settings: Settings, strategies: list[Strategy]
) -> tuple[list[Candidate], dict[str, str]]:
    """The ranking, and why each of the other strategies would be refused."""
    candidates, refusals = [], dict[str, str]()
    for strategy in strategies:
        try:
            candidates.append(tuned(predictor, strategy, settings))
        except UserError as error:
            if isinstance(error, UntraceableError) and not candidates:
                raise
            refusals.setdefault("--expert_parallel" if strategy.shards_experts else strategy.name, str(error))
    accepted = {"--expert_parallel" if each.strategy.shards_experts else each.strategy.name for each in candidates}
    if not candidates:
        raise UserError(next(iter(refusals.values())))
    refusals = {name: why for name, why in refusals.items() if name not in accepted}
    return for_long_rows(predictor, ranked(candidates)), refusals


def title(candidate: Candidate) -> str:
    strategy, size = candidate.strategy, candidate.strategy.group_size
    if strategy.shards_experts:
        return f"{strategy.name} ep{strategy.expert_size}"
    if strategy.splits_tokens:
        return f"{strategy.name} sp{strategy.sequence_size}"
    return f"{strategy.name} {size}x{candidate.devices // size}" if strategy.is_split else strategy.name


def automatic(predictor: Predictor, tunes: bool = True) -> tuple[Candidate, str]:
    """Choose a strategy for the ranks that are running, and give the reason in one line."""
    settings, count = predictor.job.settings, len(predictor.cluster.devices)
    if not tunes:
        settings = replace(settings, given=settings.given | (TUNED - {"per_device_train_batch_size"}))
    settings = with_first_budget(predictor, settings)
    plain = tuned(predictor, with_split(PRESETS["ddp" if count > 1 else "single"], settings), settings)
    is_roomy = plain.fits and plain.settings == settings

    def is_open(strategy: Strategy) -> bool:
        if strategy.is_split and getattr(settings, strategy.size_flag) == 1:
            return False
        if strategy.offloads or strategy.shards_tensors:
            # These only save memory.
            has_means = bool(native_ops.compiler()) and (bool(settings.nvme_path) or not strategy.uses_nvme)
            return not is_roomy and (has_means or not strategy.offloads)
        # Naive model parallelism is never faster than the pipeline.
        return not strategy.is_naive and (strategy.data_parallel or count == 1)

    best = survey(predictor, settings, [strategy for strategy in layouts(predictor) if is_open(strategy)])[0][0]
    need = f"{words.size(best.needed_bytes + best.allowance_bytes)} of {words.size(best.capacity_bytes)} a device"
    changes = []
    if best.settings.micro_batch_tokens != settings.micro_batch_tokens:
        changes.append(f" with micro-batches of {best.token_budget:,} tokens")
    if best.settings.recomputes != settings.recomputes:
        changes.append(" with activation checkpointing")
    changes += [
        f" with {name}"
        for flag, name in FOR_LONG_ROWS.items()
        if getattr(best.settings, flag) != getattr(settings, flag)
    ]
    reason = f"auto chose {title(best)}{' and'.join(changes)}: "
    reason += f"the fastest that is predicted to fit, in {need}" if best.fits else f"the nearest to fitting, in {need}"
    if not is_roomy and best.strategy != plain.strategy:
        reason += f"; {plain.strategy.name} does not fit as given"
    alone = tuned(predictor, PRESETS["single"], replace(settings, expert_parallel=None, sequence_parallel=None))
    if count > 1 and alone.fits and alone.tokens_per_second > (1 + TIE) * best.tokens_per_second:
        reason += f". One device would be about {alone.tokens_per_second / best.tokens_per_second:.1f}x as fast"
    return best, reason + "."
