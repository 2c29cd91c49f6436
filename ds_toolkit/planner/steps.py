"""Work out the shapes of the micro-batches that a job will have, by dividing its rows as training would.

Only the first steps and the steps that need the most memory are worked out.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.batching.schedule import Layout
from ds_toolkit.batching.steps import MicroBatch, plan_step
from ds_toolkit.planner.tracing.shapes import Shape, shape_of
from ds_toolkit.tokenize.images import BLANK_SIZE
from ds_toolkit.train.job import SAMPLED_STEPS, Job
from ds_toolkit.train.recovery.worst_case import StepsAhead


class SampledSteps:
    """The micro-batch shapes of a run's first steps and of the steps that need the most memory.

    The planner bases its predictions on these steps.
    """

    def __init__(self, job: Job) -> None:
        self.job, self._sequences, self._items = job, job.rows.sequences, job.rows.learnt_by_sequence()
        count = job.settings.step_limit or SAMPLED_STEPS
        self._steps = list(islice(job.step_order().endless(), min(SAMPLED_STEPS, count)))
        # The number of tokens in each of the first steps.
        self.tokens = [int(self._sequences.row_tokens[step].sum()) for step in self._steps]
        # The tokens of the longest row in those steps, if all its sequences were as long as its longest.
        sampled = np.isin(self._sequences.rows, np.concatenate(self._steps))
        self.row_tokens = job.task.sequences_per_row * int(self._sequences.sizes[sampled].max(axis=0).sum())
        self.first, self.worst_case = cache(self._schedule_first), cache(self._schedule_worst_case)

    @cached_property
    def costliest_image(self) -> tuple[int, int] | None:
        """The width and height of the image with the largest input to the vision tower."""
        images = self._sequences.images
        if not len(images):
            return BLANK_SIZE if self.job.source.processor else None
        width, height = images.sizes[images.values.argmax()].tolist()
        return width, height

    @cached_property
    def most_values(self) -> int:
        """The largest number of image tensor elements (pixel values) in any one sequence of the job."""
        images = self._sequences.images
        return int(np.bincount(images.sequences, images.values).max(initial=0))

    def shape(self, sizes: list[tuple[int, int]], items: int, is_packed: bool, shared: Sequence[int] = ()) -> Shape:
        parts = [part for size in sizes for part in self.job.task.encoder.parts_of(size, is_packed)]
        shape = shape_of(parts, items, is_packed, shared)
        if not self.job.source.head.has_target_stack:
            # Only an encoder-decoder has a second stack of blocks for the targets. In other models, the target's tokens
            # pass through the same blocks as the source's, so they are added to the source.
            source, square = shape.source + shape.target, shape.square + shape.target_square
            return shape._replace(source=source, target=0, square=square, target_square=0, product=0)
        return shape

    def micro_batch(self, size: tuple[int, int], count: int, is_packed: bool) -> Shape:
        """Return the shape of a micro-batch of `count` equally long sequences.

        `size` is the source length and the target length of each sequence.

        The shape is a worst case for memory. The loss is computed on every token, and every sequence gets the largest
        amount of image data that any sequence in the job has.
        """
        shape = self.shape([size] * count, count * (size[1] or size[0] - 1), is_packed)
        return shape._replace(values=count * self.most_values)

    def full_micro_batch(self, budget: int, is_packed: bool) -> Shape | None:
        """Return the shape of a micro-batch of about `budget` tokens, made of the job's longest rows that fit in it.

        Return None if every row has more than `budget` tokens.
        """
        together, tokens = self.job.task.sequences_per_row, self._sequences.sizes.sum(axis=1)
        within = np.where(together * tokens <= budget, tokens, 0)
        if not (length := int(within.max())):
            return None
        count = budget // (together * length) * together
        # Shorter rows would fill the rest of the budget. Stretch these rows to account for that.
        source, target = (self._sequences.sizes[within.argmax()] * budget // (count * length)).tolist()
        return self.micro_batch((source, target), count, is_packed)

    def _schedule_first(self, layout: Layout, needs_image: bool, count: int = SAMPLED_STEPS) -> list[list[list[Shape]]]:
        """Return the micro-batch shapes of the first `count` steps, indexed by step and then by replica."""
        steps = self._steps[:count]
        if not self._sequences.has_tokens:
            # Without data, all steps are alike.
            return [self._shapes(steps[0], layout, needs_image)] * len(steps)
        return [self._shapes(step, layout, needs_image) for step in steps]

    def _schedule_worst_case(self, layout: Layout, needs_image: bool) -> list[list[list[Shape]]]:
        """Return the micro-batch shapes of the steps that need the most memory, indexed by step and then by replica.

        The list is empty if the job has no data, or if the run is so short that `_schedule_first` covers all its steps.
        """
        if not self._sequences.has_tokens or self.job.step_count() <= len(self._steps):
            return []
        return [self._shapes(step, layout, needs_image) for step in self._ahead.worst(layout)]

    @cached_property
    def _ahead(self) -> StepsAhead:
        return StepsAhead(self.job, self.job.step_count())

    def _shapes(self, step: NDArray[np.int64], layout: Layout, needs_image: bool) -> list[list[Shape]]:
        def shape_for(planned: MicroBatch) -> Shape:
            if planned.is_prefix_pass:
                prefixes = self.shape([(length, 0) for length in planned.cached], 0, layout.packed, planned.shared)
                # The prefixes' tokens were counted as saved in the other micro-batches, and are computed here.
                return prefixes._replace(shared=-planned.computed_tokens, is_prefix_pass=True)
            sizes = [(source, target) for source, target in self._sequences.sizes[planned.sequences].tolist()]
            values = self._sequences.images.computed_values(planned.sequences, planned.shared)
            if needs_image and not values and (images := self.job.task.encoder.images):
                blank = images.blank_row
                sizes, values = [*sizes, (blank["source_size"], 0)], blank["images"][0]["values"]
            items = int(self._items[planned.sequences].sum())
            return self.shape(sizes, items, layout.packed, planned.shared)._replace(values=values)

        return [[*map(shape_for, share)] for share in plan_step(self.job.rows, step, layout)]
