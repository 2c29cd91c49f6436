"""Extrapolate the allocations that were traced in a few transformer blocks to the whole model and any micro-batch."""

from collections.abc import Container
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from ds_toolkit.ops.loss.head_loss import chunk_length
from ds_toolkit.planner.tracing.outline import Weight
from ds_toolkit.planner.tracing.recorder import (
    ACTIVATIONS,
    CROSSING,
    FLOPS,
    GRADIENTS,
    KINDS,
    LOSS,
    OPERATORS,
)
from ds_toolkit.planner.tracing.shapes import CHUNKS, TERMS, Shape
from ds_toolkit.planner.tracing.trace import Trace


@dataclass(frozen=True)
class Moment:
    """An event in a forward or backward pass through the whole model, such as the use of a weight.

    `Trace.spans[span]` lists the allocations between this event and the next event.
    """

    event: str
    # For a "use" or "gradient" event, the index of the weight in the trace.
    weight: int | None
    block: int
    span: int


@dataclass(frozen=True)
class SpanCost:
    """The memory that a micro-batch needs between two consecutive events of a forward or backward pass.

    An event is the start of a block, the use of a weight, or a gradient becoming ready.
    """

    # The bytes that the span has added by its end, and at its highest point. Each has three entries: activations, the
    # loss's tensors, and gradients that the engine has not received yet.
    net: list[float]
    high: list[float]
    # The bytes of a block's inputs. They cross between devices if a pipeline stage starts at that block.
    crossing_bytes: float


class Work(NamedTuple):
    """What a device does to compute one micro-batch."""

    flops: float
    written_bytes: float
    operators: float


class Timeline:
    """Lists the events of the whole model's forward and backward pass, such as the use of a weight, in order.

    For a micro-batch of any shape, `costs` gives the memory between each event and the next, and `work` gives the
    computation of a range of events.
    """

    def __init__(self, trace: Trace, on_gpus: bool) -> None:
        self.trace, self.weights = trace, trace.weights
        self.chunk = chunk_length(trace.vocabulary, on_gpus)
        self.blocks = list(trace.blocks)
        self.forward, self.backward = self._moments("forward"), self._moments("backward")
        self._amounts = [np.array(span.amounts, dtype=np.float64).reshape(-1, 3) for span in trace.spans]
        # (span, kind, term): the sum of each span's allocations and operations, without its releases.
        self._totals = np.zeros((len(trace.spans), len(KINDS), TERMS))
        for totals, amounts in zip(self._totals, self._amounts, strict=True):
            np.add.at(totals, tuple(amounts[:, :2].astype(int).T), amounts[:, 2].clip(0))
        self.costs = cache(self._costs)

    @cached_property
    def owners(self) -> dict[int, int]:
        """Maps each weight's index to the index of the transformer block that contains the weight.

        Tied weights and weights outside the blocks are left out.
        """
        return {
            index: number
            for number, path in enumerate(self.blocks)
            for index, weight in enumerate(self.weights)
            if len(weight.names) == 1 and weight.names[0].startswith(f"{path}.")
        }

    def _moments(self, direction: str) -> list[Moment]:
        """Return the events of the whole model's "forward" or "backward" pass, in order.

        Only a few blocks were traced, so each block gets a copy of the events of an equivalent traced block.
        """
        indices = {name: index for index, weight in enumerate(self.weights) for name in weight.names}
        by_block: dict[str, list[int]] = {}
        # The direction and the traced block that the spans so far have reached.
        current = ("", "")
        for number, span in enumerate(self.trace.spans):
            current = (span.event, span.name) if span.event in ("forward", "backward") else current
            if current[0] == direction:
                by_block.setdefault(current[1], []).append(number)
        moments = []
        for block, (path, traced) in enumerate(self.trace.blocks.items()):
            for number in by_block.get(traced, []):
                span = self.trace.spans[number]
                name = path + span.name.removeprefix(traced) if span.name.startswith(f"{traced}.") else span.name
                moments.append(Moment(span.event, indices.get(name), block, number))
        # The backward pass visits the blocks in reverse. The sort is stable, so a block's events stay in order.
        return sorted(moments, key=lambda moment: moment.block, reverse=direction == "backward")

    def _costs(self, shape: Shape) -> list[SpanCost]:
        terms = shape.terms(self.chunk, self.trace.scan_chunk)
        costs = []
        for amounts in self._amounts:
            sizes = np.zeros((len(amounts) + 1, len(KINDS)))
            sizes[np.arange(1, len(sizes)), amounts[:, 0].astype(int)] = (
                amounts[:, 2] * terms[amounts[:, 1].astype(int)]
            )
            held = sizes[:, : GRADIENTS + 1].cumsum(axis=0)
            costs.append(
                SpanCost(
                    net=held[-1].tolist(),
                    high=held[held.sum(axis=1).argmax()].tolist(),
                    crossing_bytes=float(sizes[:, CROSSING].sum()),
                )
            )
        return costs

    def work(self, moments: list[Moment], shapes: list[Shape]) -> list[Work]:
        """Return the computation that these events stand for, for each of the micro-batches in `shapes`."""
        counts = np.bincount([moment.span for moment in moments], minlength=len(self._totals))
        factors, results = np.tensordot(counts, self._totals, axes=1), []
        for shape in shapes:
            terms = shape.terms(self.chunk, self.trace.scan_chunk)
            # The trace covers two chunks of the loss. Scale their work up to all chunks.
            terms[CHUNKS] *= shape.items / max(1, min(shape.items, 2 * self.chunk))
            totals = (factors @ terms).tolist()
            written = totals[ACTIVATIONS] + totals[LOSS] + totals[GRADIENTS]
            results.append(Work(totals[FLOPS], written, totals[OPERATORS]))
        return results

    def crossing_bytes(self, shape: Shape, block: int) -> float:
        """Return the bytes of activations that transformer block number `block` receives in one micro-batch."""
        costs = self.costs(shape)
        return sum(costs[moment.span].crossing_bytes for moment in self.forward if moment.block == block)


@dataclass(frozen=True)
class Share:
    """The part of the model that one device runs: its weights, and the events of its forward and backward pass."""

    forward: list[Moment]
    backward: list[Moment]
    weights: dict[int, Weight]
    # This stage's first block and the next stage's first block. They are None on the first and on the last stage.
    entry: int | None = None
    exit: int | None = None
    # The block that holds each weight. Only ZeRO-3 needs this.
    owners: dict[int, int] = field(default_factory=dict)


def stage_share(timeline: Timeline, blocks: Container[int], weights: Container[int]) -> Share:
    """Return the part of the model that one pipeline stage runs, given the indices of its blocks and its weights."""
    forward, backward = (
        [moment for moment in moments if moment.block in blocks] for moments in (timeline.forward, timeline.backward)
    )
    held = {index: weight for index, weight in enumerate(timeline.weights) if index in weights}
    after = forward[-1].block + 1
    return Share(forward, backward, held, forward[0].block or None, after if after < len(timeline.blocks) else None)
