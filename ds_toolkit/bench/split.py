"""Where a step's time goes, from steps in which every collective blocks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ds_toolkit.compat.torch.collectives import Exchange

PARTS = ("compute", "communication", "waiting", "data", "optimizer")
Split = dict[str, float]


@dataclass
class Dissection:
    """One rank's view of one step."""

    data_seconds: float
    seconds: float = 0.0
    optimizer_seconds: float = 0.0
    tokens: int = 0
    exchanges: "list[Exchange]" = field(default_factory=list)


def split_seconds(ranks: list[list[Dissection]], overlapped_seconds: float | None) -> list[Split]:
    """Each rank's mean step, in parts.

    GPUs hide communication behind compute. Where `overlapped_seconds` gives the length of a step in which they may,
    what blocking added is taken off again.
    """
    steps = [_split_step(list(views)) for views in zip(*ranks, strict=True)]
    splits = [{part: fmean(step[rank][part] for step in steps) for part in PARTS} for rank in range(len(ranks))]
    for split in splits if overlapped_seconds else []:
        added = max(0.0, sum(split.values()) - (overlapped_seconds or 0))
        split["communication"] = max(0.0, split["communication"] - added)
    return splits


def shares(splits: list[Split]) -> Split:
    """Each part's share of all ranks' time together."""
    total = sum(sum(split.values()) for split in splits)
    return {part: sum(split[part] for split in splits) / total for part in PARTS}


def _split_step(views: list[Dissection]) -> list[Split]:
    # The last rank to reach a collective waits for nobody, so the shortest stay in it is the transfer itself.
    transfers: dict[tuple[str, int], float] = {}
    for view in views:
        for key, seconds in _numbered(view):
            transfers[key] = min(seconds, transfers.get(key, seconds))
    longest = max(view.seconds for view in views)
    splits = []
    for view in views:
        inside = sum(exchange.seconds for exchange in view.exchanges)
        communication = sum(transfers[key] for key, _ in _numbered(view))
        splits.append(
            {
                "compute": view.seconds - inside - view.data_seconds - view.optimizer_seconds,
                "communication": communication,
                "waiting": inside - communication + longest - view.seconds,
                "data": view.data_seconds,
                "optimizer": view.optimizer_seconds,
            }
        )
    return splits


def _numbered(view: Dissection) -> Iterator[tuple[tuple[str, int], float]]:
    seen = Counter[str]()
    for exchange in view.exchanges:
        seen[exchange.channel] += 1
        yield (exchange.channel, seen[exchange.channel]), exchange.seconds
