"""Take the steps of a run with --streaming from a stream of windows.

The windows' rows form one sequence, and each step takes the next rows of it. The job's training rows are replaced
whenever fewer than a step's are left: by those that are left, and the next window's.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow

from ds_toolkit.batching.steps import Step
from ds_toolkit.data.streaming.corpus import Cursor
from ds_toolkit.data.streaming.stream import Stream, Window
from ds_toolkit.errors import UserError, shared
from ds_toolkit.train.engine.rank_model import RankModel
from ds_toolkit.train.evaluation.metric_sums import MetricSums
from ds_toolkit.train.step.loader import StepLoader
from ds_toolkit.train.step.source import LoadedStep, LoaderFactory, StepSource


class _Place(NamedTuple):
    """The next row to train on: its window, and the number of rows before it there."""

    cursor: Cursor
    row: int
    # The sums of `Window.counts` over the earlier windows.
    counts: Counter[str]


class StreamSource(StepSource):
    """Provides the micro-batches of each optimizer step from the job's `Stream`."""

    def __init__(self, model: RankModel) -> None:
        super().__init__(model)
        assert model.job.stream
        self._stream: Stream = model.job.stream
        self._place = self._starting_place()
        # The windows that have rows left. The first is that of `_place`.
        self._windows: list[Window] = []

    def _starting_place(self) -> _Place:
        job = self.model.job
        stored = job.resumed.state.get("stream") if job.resumed else None
        if not stored or stored["order"] != self._order():
            # With other files or another seed, the stored place means nothing, so the epoch starts again.
            return _Place(Cursor(job.step_order().start.epoch), 0, Counter())
        epoch, window, lanes = stored["cursor"]
        return _Place(Cursor(epoch, window, tuple(map(tuple, lanes))), stored["row"], Counter(stored["counts"]))

    def _order(self) -> list[Any]:
        # Without the sizes, so that a run keeps its place after a bad row was corrected.
        return [self._stream.corpus.digest(with_sizes=False), self._stream.corpus.seed]

    def begin(self) -> None:
        self._stream.start_at(self._place.cursor)

    def steps_of_epoch(self, loader: StepLoader, epochs_done: int, loader_for: LoaderFactory) -> Iterator[LoadedStep]:
        job, first = self.model.job, self._place
        size, epoch = job.step_order().global_batch_size, first.cursor.epoch
        has_steps = first.cursor != Cursor(epoch) or first.row > 0
        while self._place.cursor.epoch == epoch:
            table, is_last = self._rows_for(size, epoch)
            takes_rest = is_last and not job.settings.dataloader_drop_last
            used = len(table) if takes_rest else len(table) // size * size
            steps = np.array_split(np.arange(used), range(size, used, size)) if used else []
            if steps:
                has_steps = True
                self._use(table)
            for number, step in enumerate(self.stopping.sharing_loader_errors(loader_for(self.builder, steps)), 1):
                ends_epoch = is_last and number == len(steps)
                yield LoadedStep(
                    step, epoch + 1.0 if ends_epoch else self._stream.corpus.epochs_at(self._place.cursor), ends_epoch
                )
                self._stream.keep_ahead()
            self._drop_rest()
        if not has_steps:
            raise shared(
                UserError(f"An epoch of {self._stream.corpus.name} has no full step. Lower --global_batch_size.")
            )

    def _rows_for(self, size: int, epoch: int) -> tuple[pyarrow.Table, bool]:
        """Take windows until `size` rows are left or the epoch ends. Return those rows, and whether it ends."""
        taken = 0
        while not self._windows or (self._left() < size and self._windows[-1].end.epoch == epoch):
            self._windows.append(self._stream.take())
            taken += 1
        self._stream.depth = max(1, taken)
        table = pyarrow.concat_tables(window.table for window in self._windows).slice(self._place.row)
        return table, self._windows[-1].end.epoch > epoch

    def _left(self) -> int:
        return sum(len(window.table) for window in self._windows) - self._place.row

    def _use(self, table: pyarrow.Table) -> None:
        self.model.job = replace(self.model.job, train=self._stream.as_rows(table.combine_chunks()))
        self.verify_lengths(self.model.job.train)
        self.loader_dataset()

    def advance(self, step: Step, metrics: MetricSums) -> None:
        self._pass_over(step["rows"])
        self._drop_rest()

    def _drop_rest(self) -> None:
        """Pass over an epoch's last rows, if there are none or --dataloader_drop_last leaves them out."""
        settings = self.model.job.settings
        least = settings.global_batch_size if settings.dataloader_drop_last else None
        if self._windows and self._windows[-1].end.epoch > self._place.cursor.epoch and self._left() < (least or 1):
            self._pass_over(self._left())

    def _pass_over(self, rows: int) -> None:
        cursor, row, counts = self._place
        row += rows
        while self._windows and row >= len(self._windows[0].table):
            done = self._windows.pop(0)
            cursor, row, counts = done.end, row - len(done.table), counts + Counter(done.counts)
        self._place = _Place(cursor, row, counts)

    def end(self) -> None:
        self.model.job = replace(self.model.job, train=self._stream.opening)

    def record(self) -> dict[str, Any]:
        cursor, row, counts = self._place
        return {
            "position": {"epoch": cursor.epoch, "row": 0},
            "stream": {"order": self._order(), "cursor": cursor, "row": row, "counts": dict(counts)},
        }

    def totals(self) -> dict[str, int]:
        """Return the sums of `Window.counts` over the windows that the run has begun, in all its launches."""
        counts = self._place.counts + Counter(self._windows[0].counts if self._windows and self._place.row else {})
        return {name: counts[name] for name in ("rows", "tokens", "rows_cut", "rows_too_long", "rows_skipped")}
