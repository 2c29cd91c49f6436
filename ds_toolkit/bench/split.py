"""Split a step's time into compute, communication, waiting, data loading and the optimizer.

The timings come from steps in which every collective blocks until it has finished.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from ds_toolkit.compat.torch.collectives import Exchange

PARTS = ("compute", "communication", "waiting", "data", "optimizer")
Split = dict[str, float]


@dataclass
class StepTimings:
    """One rank's timings of one training step, measured with every collective forced to block until it finished."""

    data_seconds: float
    seconds: float = 0.0
    optimizer_seconds: float = 0.0
    tokens: int = 0
    exchanges: list[Exchange] = field(default_factory=list)


def split_seconds(ranks: list[list[StepTimings]], overlapped_seconds: float | None) -> list[Split]:
    """Return, for each rank, its mean seconds per step in compute, communication, waiting, data and the optimizer.

    The timings come from steps whose collectives were forced to block. On GPUs such steps are slower than normal steps,
    because communication cannot overlap with compute. So if `overlapped_seconds` gives the time of a normal step, the
    difference is subtracted from the communication time.
    """
    steps = [list(_split_step(rank_steps)) for rank_steps in zip(*ranks, strict=True)]
    splits = [{part: fmean(step[rank][part] for step in steps) for part in PARTS} for rank in range(len(ranks))]
    if overlapped_seconds:
        for split in splits:
            added = max(0.0, sum(split.values()) - overlapped_seconds)
            split["communication"] = max(0.0, split["communication"] - added)
    return splits


def shares(splits: list[Split]) -> Split:
    """Return the fraction of all ranks' time spent on compute, communication, waiting, data and the optimizer."""
    total = sum(sum(split.values()) for split in splits)
    return {part: sum(split[part] for split in splits) / total for part in PARTS}


def _split_step(rank_steps: Sequence[StepTimings]) -> Iterator[Split]:
    """Yield one dict for each rank, with its seconds of compute, communication, waiting, data and the optimizer.

    `rank_steps` has every rank's timings of the same training step.
    """
    # The last rank to reach a collective waits for nobody, so the shortest time of any rank is the transfer time.
    transfers: dict[tuple[str, int], float] = {}
    for rank_step in rank_steps:
        for key, seconds in _numbered(rank_step):
            transfers[key] = min(seconds, transfers.get(key, seconds))
    longest = max(rank_step.seconds for rank_step in rank_steps)
    for rank_step in rank_steps:
        in_collectives = sum(exchange.seconds for exchange in rank_step.exchanges)
        communication = sum(transfers[key] for key, _ in _numbered(rank_step))
        yield {
            "compute": rank_step.seconds - in_collectives - rank_step.data_seconds - rank_step.optimizer_seconds,
            "communication": communication,
            "waiting": in_collectives - communication + longest - rank_step.seconds,
            "data": rank_step.data_seconds,
            "optimizer": rank_step.optimizer_seconds,
        }


def _numbered(rank_step: StepTimings) -> Iterator[tuple[tuple[str, int], float]]:
    """Yield (key, seconds) for each collective of a rank's step. The same collective has the same key on every rank."""
    seen = Counter[str]()
    for exchange in rank_step.exchanges:
        seen[exchange.channel] += 1
        yield (exchange.channel, seen[exchange.channel]), exchange.seconds
