"""Choose the options of one strategy that only affect memory and speed, such as how much to recompute.

The options never change the training result. An option that the user has set is not changed.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.parallelism import with_split
from ds_toolkit.config.settings import CHECKPOINTING_FLAGS, Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.planner.budget import COMFORTABLE_FILL, SPEED_TIE, fit_budget, tuned_budget
from ds_toolkit.planner.compilation import with_compilation
from ds_toolkit.planner.predict import Candidate, Planner, UntraceableError
from ds_toolkit.train.job import is_budget_open

# The planner tries to recompute every n-th block in full, for each of these n.
_INTERVALS = (4, 2)
_SELECTIVE = {"selective_checkpointing": True}
# A job that fits is checkpointed selectively only if activations are at least this share of its peak memory.
_LARGE_ACTIVATIONS = 0.25


def tune(planner: Planner, strategy: Strategy, settings: Settings, template: Config | None = None) -> Candidate:
    """Find the best options for one strategy, and return the prediction for the job with those options.

    A job that does not fit takes the cheapest level of checkpointing that fits. A level that fits only with small
    micro-batches may lose to a later one, if that is predicted to be faster.
    """
    with_split(strategy, settings)
    settings = with_compilation(planner, strategy, settings, template)
    tried = [fit_budget(planner, strategy, settings, template)]
    if not tried[0].fits_at_full_speed:
        tried += _with_checkpointing(planner, tried[0], settings, template)
    chosen = _with_spare_memory(planner, ranked(tried)[0], template)
    return _with_less_memory(planner, chosen, settings, template) if tried[0].fits_at_full_speed else chosen


def _with_less_memory(planner: Planner, plain: Candidate, given: Settings, template: Config | None) -> Candidate:
    """Switch to selective checkpointing, if that saves more memory than a smaller budget does for the same time.

    `plain` has the smallest budget whose speed ties with the best. Where each micro-batch exchanges all gradients,
    small budgets are slow, so that budget is large. Recomputing may then be the better use of the same few percent.
    """
    strategy, settings = plain.strategy, plain.settings.updated(_SELECTIVE)
    is_open = is_budget_open(given) and _SELECTIVE in _levels(given)
    if (
        not (is_open and strategy.shards_gradients)
        or plain.parts["activations"] < _LARGE_ACTIVATIONS * plain.peak_bytes
    ):
        return plain
    _, best = tuned_budget(planner, strategy, plain.settings, template)
    # Some models do not support checkpointing.
    with suppress(UntraceableError):
        if budget := tuned_budget(planner, strategy, settings, template, best)[0]:
            selective = planner.predict(strategy, settings.updated({"micro_batch_tokens": budget}), template)
            return min(plain, selective, key=lambda candidate: candidate.needed_bytes)
    return plain


def _levels(settings: Settings) -> list[dict[str, Any]]:
    """Return the flag values of each level of checkpointing that the planner may choose, cheapest first."""
    if settings.recomputes or settings.given & CHECKPOINTING_FLAGS:
        return []
    # Selective checkpointing cannot keep the results of Liger's kernels, or of flex attention outside a compiled block.
    has_flex_attention = "flex" in (settings.attn_implementation or "") and not settings.torch_compile
    may_select = not ("selective_checkpointing" in settings.given or settings.use_liger_kernel or has_flex_attention)
    selective: dict[str, Any] = _SELECTIVE if may_select else {}
    whole: dict[str, Any] = {"activation_checkpointing": True}
    in_part = [selective | whole | {"activation_checkpointing_kwargs": {"every_n_layers": n}} for n in _INTERVALS]
    return [level for level in (selective, *in_part, whole) if level]


def _with_checkpointing(
    planner: Planner, plain: Candidate, settings: Settings, template: Config | None
) -> Iterator[Candidate]:
    """Yield predictions with more and more checkpointing, up to the first level that has room for its budget.

    A level that is slower than the one before does not end the search, because a later level may allow far larger
    micro-batches.
    """

    def predictions(levels: list[dict[str, Any]]) -> Iterator[Candidate]:
        for level in levels:
            # Some models do not support checkpointing.
            with suppress(UntraceableError):
                yield fit_budget(planner, plain.strategy, settings.updated(level), template)

    levels, last = _levels(settings), None
    if not plain.fits:
        # Each level needs a trace of its own. If the last level does not fit, the others need not be tried.
        last = next(predictions(levels[-1:]), None)
        if last and not last.fits:
            yield last
            return
    for candidate in predictions(levels):
        yield candidate
        if candidate.fits_at_full_speed:
            break
    # If the host cannot launch kernels as fast as a GPU runs them, recomputing whole blocks beats selective levels.
    if last and planner.cluster.on_gpus:
        yield last


def _with_spare_memory(planner: Planner, candidate: Candidate, template: Config | None) -> Candidate:
    """Turn on the options that use more memory to gain speed, and return the new prediction.

    The options are --ds3_gather_for_generation and --coalesce_grad_reduction. An option is turned on only if the job
    still fits in memory with it.
    """
    strategy, settings = candidate.strategy, candidate.settings
    is_open = settings.value("ds3_gather_for_generation") is None
    if settings.samples_rows and strategy.shards_parameters and is_open:
        # Without --ds3_gather_for_generation, ZeRO-3 all-gathers the model for every sampled token. That is so slow
        # that this option may use all remaining memory.
        whole = fit_budget(planner, strategy, settings.updated({"ds3_gather_for_generation": True}), template)
        candidate = whole if whole.fits else candidate
    settings = candidate.settings
    may_coalesce = settings.coalesce_grad_reduction is None and strategy.shards_gradients and not strategy.offloads
    if not (may_coalesce and candidate.fits):
        return candidate
    # Coalescing keeps whole gradients through the step, and exchanges them once. Micro-batches then cost less, so their
    # budget may shrink by more memory than the gradients take.
    coalesced = fit_budget(planner, strategy, settings.updated({"coalesce_grad_reduction": True}), template)
    speedup = coalesced.tokens_per_second / candidate.tokens_per_second
    if speedup > 1 + SPEED_TIE and coalesced.fill <= COMFORTABLE_FILL:
        return coalesced
    return coalesced if speedup >= 1 - SPEED_TIE and coalesced.needed_bytes < candidate.needed_bytes else candidate


def ranked(candidates: list[Candidate]) -> list[Candidate]:
    """Sort candidates from best to worst.

    The candidates that fit in memory come first, fastest first. Two candidates whose speeds differ by less than the
    fraction `SPEED_TIE` keep their original order. The candidates that do not fit come last, sorted by how close they
    come to fitting.
    """
    fitting = [candidate for candidate in candidates if candidate.fits]
    order = []
    while fitting:
        threshold = max(candidate.tokens_per_second for candidate in fitting) * (1 - SPEED_TIE)
        order.append(next(candidate for candidate in fitting if candidate.tokens_per_second >= threshold))
        fitting.remove(order[-1])
    others = [candidate for candidate in candidates if not candidate.fits]
    return order + sorted(others, key=lambda candidate: (candidate.fill, candidate.device_fill))


def without_tuning(planner: Planner, candidate: Candidate) -> Settings:
    """Return a candidate's settings, with the flags that `tune` chooses reset to the values that the job has."""
    given = planner.job.settings
    names = {"micro_batch_tokens", "selective_checkpointing", "coalesce_grad_reduction", "torch_compile"}
    settings = candidate.settings.updated({name: given.value(name) for name in names})
    kept = {name: value for name, value in settings.forwarded.items() if name not in CHECKPOINTING_FLAGS}
    return replace(
        settings,
        forwarded=kept | {name: given.forwarded[name] for name in given.forwarded.keys() & CHECKPOINTING_FLAGS},
    )


def checkpointing_flags(settings: Settings) -> dict[str, Any]:
    """Return the flags that turn on the level of checkpointing that these settings have."""
    values: dict[str, Any] = {"selective_checkpointing": True} if settings.selective_checkpointing else {}
    if settings.recomputes:
        values["activation_checkpointing"] = True
    if settings.recomputed_every > 1:
        values["activation_checkpointing_kwargs"] = {"every_n_layers": settings.recomputed_every}
    return values


def describe_checkpointing(settings: Settings) -> str:
    """Name the settings' level of checkpointing for a message. The result is empty if nothing is recomputed."""
    if settings.recomputed_every == 1:
        return "activation checkpointing"
    levels = ["selective checkpointing"] if settings.selective_checkpointing else []
    if settings.recomputes:
        levels.append(f"activation checkpointing of one block in {settings.recomputed_every}")
    return " and ".join(levels)
