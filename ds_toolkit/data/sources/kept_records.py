"""Copies the rows of an input file to a temporary file.

With the copy, each generated output can be written beside its input row, even if the input file changes or disappears
in the meantime.
"""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from ds_toolkit.data.records import Record, Source
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError, explaining_os_errors

_BATCH_RECORDS = 100


def with_copied_records(source: Source, world: World) -> Source:
    """Copy a data source's rows to a temporary file now, and return a source that reads from the copy.

    Only rank 0 makes the copy, because only rank 0 writes outputs. The other ranks get `source` unchanged.
    """
    kept = [source]
    world.on_main(lambda: kept.append(_Copy().of(source)))
    return kept[-1]


class _Copy:
    """Stores raw rows in a temporary file. The file has no name, so it disappears however the process ends."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def of(self, source: Source) -> Source:
        if source.parts:
            parts = Source.joined([self.of(part) for part in source.parts], source.name)
            return replace(source, scan=parts.scan, digest=parts.digest, parts=parts.parts)
        digest, records, offsets = source.digest(), source.scan(), []
        while batch := list(islice(records, _BATCH_RECORDS)):
            with explaining_os_errors(f"Cannot keep a copy of {source.name}", "Make room, or set TMPDIR."):
                offsets.append(self.file.seek(0, os.SEEK_END))
                pickle.dump(batch, self.file)
                self.file.flush()
        if source.digest() != digest:
            raise UserError(f"{source.name} changed while it was being read. Start again once it is written.")
        return replace(source, scan=partial(self._scan, offsets), digest=lambda: digest)

    def _scan(self, offsets: list[int]) -> Iterator[Record]:
        for offset in offsets:
            self.file.seek(offset)
            yield from pickle.load(self.file)
