"""A trace, stretched to the whole model and to one micro-batch's shape."""

from collections.abc import Container
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate, groupby

import numpy as np

from ds_toolkit.ops.loss.head_loss import chunk_length
from ds_toolkit.planner.tracing.outline import Weight
from ds_toolkit.planner.tracing.recorder import CROSSING, FLOPS, GRADIENTS, HEAD_FLOPS, KINDS, OPERATORS
from ds_toolkit.planner.tracing.shapes import Shape
from ds_toolkit.planner.tracing.trace import Trace

# Bytes of activations, of the loss, and of gradients on their way.
Bytes = tuple[float, float, float]


@dataclass(frozen=True)
class Moment:
    """A landmark in the whole model, and the traced span that follows it."""

    event: str
    # An index into the trace's weights, for the events that concern one.
    weight: int | None
    block: int
    span: int


@dataclass(frozen=True)
class Costs:
    """The costs of each traced span.

    `high` is the most that it adds at any time, and `net` what it has added by its end.
    """

    net: list[Bytes]
    high: list[Bytes]
    flops: list[float]
    written_bytes: list[float]
    operators: list[float]
    crossing_bytes: list[float]


class Timeline:
    """The moments of a pass through the whole model, and their costs for any shape."""

    def __init__(self, trace: Trace, on_gpus: bool) -> None:
        self.trace, self.weights = trace, trace.weights
        self.chunk = chunk_length(trace.vocabulary, on_gpus)
        self.blocks = list(trace.blocks)
        self.forward, self.backward = self._moments("forward"), self._moments("backward")
        self._amounts = [np.array(span.amounts, dtype=np.float64).reshape(-1, 3) for span in trace.spans]
        self.costs = cache(self._costs)

    @cached_property
    def owners(self) -> dict[int, int]:
        """The block of each weight that lies in exactly one."""
        numbers = {path: number for number, path in enumerate(self.blocks)}
        paths = (list(accumulate(weight.names[0].split("."), "{}.{}".format)) for weight in self.weights)
        found = ((index, numbers[path]) for index, above in enumerate(paths) for path in above if path in numbers)
        return {index: number for index, number in found if len(self.weights[index].names) == 1}

    def _moments(self, direction: str) -> list[Moment]:
        indices = {name: index for index, weight in enumerate(self.weights) for name in weight.names}
        by_block: dict[str, list[int]] = {}
        place = ("", "")
        for number, span in enumerate(self.trace.spans):
            place = (span.event, span.name) if span.event in ("forward", "backward") else place
            if place[0] == direction:
                by_block.setdefault(place[1], []).append(number)
        moments = []
        for block, (path, traced) in enumerate(self.trace.blocks.items()):
            for number in by_block.get(traced, []):
                span = self.trace.spans[number]
                name = path + span.name.removeprefix(traced) if span.name.startswith(f"{traced}.") else span.name
                moments.append(Moment(span.event, indices.get(name), block, number))
        runs = [list(run) for _, run in groupby(moments, lambda moment: moment.block)]
        return [moment for run in runs[:: 1 if direction == "forward" else -1] for moment in run]

    def _costs(self, shape: Shape) -> Costs:
        terms = shape.terms(self.chunk, self.trace.scan_chunk)
        # The trace has two chunks of the loss, and the rest take as long.
        chunks = shape.items / max(1, min(shape.items, 2 * self.chunk))
        costs = Costs([], [], [], [], [], [])
        for amounts in self._amounts:
            sizes = np.zeros((len(amounts) + 1, len(KINDS)))
            sizes[np.arange(1, len(sizes)), amounts[:, 0].astype(int)] = (
                amounts[:, 2] * terms[amounts[:, 1].astype(int)]
            )
            held, totals = sizes[:, : GRADIENTS + 1].cumsum(axis=0), sizes.clip(0).sum(axis=0).tolist()
            costs.net.append(tuple(held[-1].tolist()))
            costs.high.append(tuple(held[held.sum(axis=1).argmax()].tolist()))
            costs.flops.append(totals[FLOPS] + chunks * totals[HEAD_FLOPS])
            costs.written_bytes.append(totals[0] + chunks * totals[1] + totals[2])
            costs.operators.append(totals[OPERATORS])
            costs.crossing_bytes.append(totals[CROSSING])
        return costs

    def crossing_bytes(self, shape: Shape, block: int) -> float:
        """What passes into this block from the one before."""
        crossing = self.costs(shape).crossing_bytes
        return sum(crossing[moment.span] for moment in self.forward if moment.block == block)


@dataclass(frozen=True)
class Share:
    """The part of the model on one device."""

    forward: list[Moment]
    backward: list[Moment]
    weights: dict[int, Weight]
    # The blocks at which a pass enters from, and leaves for, another device.
    entry: int | None = None
    exit: int | None = None
    # For the weights within blocks, the block.
    owners: dict[int, int] = field(default_factory=dict)


def share_of(timeline: Timeline, blocks: Container[int] | None = None, weights: Container[int] | None = None) -> Share:
    if blocks is None or weights is None:
        return Share(timeline.forward, timeline.backward, dict(enumerate(timeline.weights)), owners=timeline.owners)
    forward, backward = ([m for m in moments if m.block in blocks] for moments in (timeline.forward, timeline.backward))
    held = {index: weight for index, weight in enumerate(timeline.weights) if index in weights}
    after = forward[-1].block + 1
    return Share(forward, backward, held, forward[0].block or None, after if after < len(timeline.blocks) else None)
