"""Turn a corpus's windows into shuffled tables of tokens, ahead of the steps that train on them.

A thread of rank 0 reads the next window. All ranks then get its records, and each tokenises a share of them in worker
processes. The ranks exchange the tokens when the window is needed. All collectives run on the training thread, between
two steps.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import datasets
import numpy as np
import pyarrow

from ds_toolkit.compat.arrow import stored_rows
from ds_toolkit.data.rows import Rows
from ds_toolkit.data.streaming.corpus import Corpus, Cursor, RawWindow
from ds_toolkit.data.workers import SCHEMA, Encode, EncodedChunk, Skipped, Workers, chunks_of
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import shared

# Small enough that a window keeps a hundred processes busy.
_CHUNK_CHARACTERS = 2**16


class Window(NamedTuple):
    """The rows that training can use of the records between two cursors, in training order."""

    start: Cursor
    end: Cursor
    table: pyarrow.Table
    # What run.json counts: the rows, their tokens, and the rows that were cut or left out.
    counts: dict[str, int]


class _Tokenising(NamedTuple):
    start: Cursor
    end: Cursor
    own_chunks: list[Future[EncodedChunk]]


@dataclass
class Stream:
    """Provides a corpus's windows to all ranks, which call each method together."""

    corpus: Corpus
    world: World
    # The first window's rows, from which the run is set up and planned, and where that window ends.
    opening: Rows
    opening_end: Cursor
    encode: Encode
    # Leaves out the rows that training cannot use, and tells the user.
    usable: Callable[[Rows], Rows]
    worker_count: int
    # The number of windows to tokenise ahead.
    depth: int = 1
    _pending: deque[_Tokenising] = field(default_factory=deque)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the workers and the reading thread for the `with` block. Enter it before the model loads: it forks."""
        with ExitStack() as self._cleanup:
            self._workers = self._cleanup.enter_context(closing(Workers(self.encode, self.worker_count)))
            self._reader = ThreadPoolExecutor(1, "ds_toolkit-reader")
            self._cleanup.callback(self._reader.shutdown)
            yield

    def start_at(self, cursor: Cursor) -> None:
        """Begin to read. Call this once, inside `running`."""
        self._is_at_opening = cursor == Cursor()
        self._raw: Generator[RawWindow] = self.corpus.windows(self.opening_end if self._is_at_opening else cursor)
        self._cleanup.callback(self._reader.submit, self._raw.close)
        self._read_next()

    def _read_next(self) -> None:
        self._reading = self._reader.submit(next, self._raw) if self.world.is_main else None

    def keep_ahead(self) -> None:
        """Start to tokenise the next window if rank 0 has read it. This never waits for the reading."""
        if len(self._pending) < self.depth and self.world.maximum(bool(self._reading and self._has_read())):
            self._tokenise_next()

    def _has_read(self) -> bool:
        # A file that cannot be read stops the run only once its rows are needed.
        return self._reading is not None and self._reading.done() and not self._reading.exception()

    def _tokenise_next(self) -> None:
        def read() -> RawWindow:
            assert self._reading
            return self._reading.result()

        raw = self.world.on_main_without_timeout(read)
        self._read_next()
        records = (record._replace(place=f"{name}, {record.place}") for name, record in raw.records)
        own = islice(chunks_of(enumerate(records), _CHUNK_CHARACTERS), self.world.rank, None, self.world.size)
        self._pending.append(_Tokenising(raw.start, raw.end, [*map(self._workers.submit, own)]))

    def take(self) -> Window:
        """Return the next window, and wait for it if it is not ready."""
        if self._is_at_opening:
            self._is_at_opening = False
            return self._window(Cursor(), self.opening_end, self.opening)
        if not self._pending:
            self._tokenise_next()
        start, end, own = self._pending.popleft()
        by_rank = self.world.on_every_rank(lambda: [*map(self._workers.result, own)])
        chunks, skipped = [*filter(None, chain(*zip_longest(*by_rank)))], Skipped()
        for chunk in chunks:
            if chunk.bad and not self.corpus.reading.skips_bad_rows:
                raise shared(self.opening.source.refusal(chunk.bad[0].place, chunk.bad[0].problem))
            skipped.add(chunk.bad)
        rows = self.as_rows(pyarrow.Table.from_batches([chunk.rows for chunk in chunks], SCHEMA))
        return self._window(start, end, self.usable(replace(rows, skipped=skipped, too_long=0)))

    def as_rows(self, table: pyarrow.Table) -> Rows:
        # Without a fingerprint, `datasets` would hash the whole table.
        return replace(self.opening, table=datasets.Dataset(table, fingerprint=self.opening.fingerprint))

    def _window(self, start: Cursor, end: Cursor, rows: Rows) -> Window:
        order = self.corpus.shuffled(len(rows), f"epoch {start.epoch}", start.window)
        counts = {
            "rows": len(rows),
            "tokens": int(rows.sizes().sum()),
            "rows_cut": int((rows.column("tokens_cut") > 0).sum()),
            "rows_too_long": rows.too_long,
            "rows_skipped": rows.skipped.count,
        }
        table = rows.table.data.table.take(stored_rows(rows.table)[np.array(order, np.int64)])
        return Window(start, end, table.cast(SCHEMA), counts)
