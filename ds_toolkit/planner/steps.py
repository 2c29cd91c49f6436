"""A job's first steps as the scheduler will cut them, by the shapes of their micro-batches."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.data.schedule import Layout
from ds_toolkit.data.steps import MicroBatch, plan_step
from ds_toolkit.engines.job import SAMPLED_STEPS, Job
from ds_toolkit.models.heads import Head
from ds_toolkit.planner.shapes import Shape, shape_of
from ds_toolkit.tasks.images import BLANK_SIZE
from ds_toolkit.tasks.text import TextTask


class SampledSteps:
    """The steps that stand for a run in its plan."""

    def __init__(self, job: Job) -> None:
        self.job, self._sequences, self._items = job, job.rows.sequences, job.rows.learnt_by_sequence()
        count = job.settings.step_limit or SAMPLED_STEPS
        self._steps = list(islice(job.step_order().endless(), min(SAMPLED_STEPS, count)))
        # Of each step.
        self.tokens = [int(self._sequences.row_tokens[step].sum()) for step in self._steps]
        self.scheduled = cache(self._schedule)

    @cached_property
    def costliest_image(self) -> tuple[int, int] | None:
        """The width and height of the image that gives the vision tower the most."""
        images = self._sequences.images
        if not len(images):
            return BLANK_SIZE if self.job.source.processor else None
        width, height = images.sizes[images.values.argmax()].tolist()
        return width, height

    @cached_property
    def most_values(self) -> int:
        """The most that one row gives the vision tower."""
        images = self._sequences.images
        return int(np.bincount(images.sequences, images.values).max(initial=0))

    def shape(self, sizes: list[tuple[int, int]], items: int, is_packed: bool, shared: Sequence[int] = ()) -> Shape:
        shape = shape_of(sizes, items, is_packed, shared)
        if self.job.source.head is not Head.SEQ2SEQ_LM:
            # A row's other texts pass through the one stack that was traced.
            source, square = shape.source + shape.target, shape.square + shape.target_square
            return shape._replace(source=source, target=0, square=square, target_square=0, product=0)
        return shape

    def _schedule(self, layout: Layout, needs_image: bool) -> list[list[list[Shape]]]:
        """By step and replica, the micro-batches."""

        def shape_for(planned: MicroBatch) -> Shape:
            sizes = [(source, target) for source, target in self._sequences.sizes[planned.sequences].tolist()]
            values = self._sequences.images.computed_values(planned.sequences, planned.shared)
            if needs_image and not values and isinstance(task := self.job.task, TextTask) and task.images:
                blank = task.images.blank_row
                sizes, values = [*sizes, (blank["source_size"], 0)], blank["images"][0]["values"]
            items = int(self._items[planned.sequences].sum())
            return self.shape(sizes, items, layout.packed, planned.shared)._replace(values=values)

        def shapes(step: NDArray[np.int64]) -> list[list[Shape]]:
            return [[*map(shape_for, share)] for share in plan_step(self.job.rows, step, layout)]

        # Without data, all steps are alike.
        return (
            [*map(shapes, self._steps)] if self._sequences.has_tokens else [shapes(self._steps[0])] * len(self._steps)
        )
