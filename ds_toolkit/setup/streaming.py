"""Set up --streaming. The run is set up from the corpus's first window, as if that were all its training data."""

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ds_toolkit.config.settings import Settings, listed
from ds_toolkit.data.examples import Example, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields, is_blank, plain_name
from ds_toolkit.data.records import Reading, Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.streaming.corpus import Corpus, Cursor
from ds_toolkit.data.streaming.shards import find_shards
from ds_toolkit.data.streaming.stream import Stream
from ds_toolkit.data.survey import typical_record
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import ToolkitError, UserError
from ds_toolkit.setup.images import schema_for
from ds_toolkit.setup.long_rows import within_length
from ds_toolkit.setup.rows import encoder_for, note_remarks, note_skipped, with_items, worker_count
from ds_toolkit.tasks.task import Task
from ds_toolkit.utils import notices
from ds_toolkit.utils.text import first_few

# What differs between two notices of the same kind: their counts, and the places of their rows.
_PARTICULARS = re.compile(r"\(.*\)|[\d,]+|\n.*|s\b")


class Opening(NamedTuple):
    """A corpus, the records of its first window, and where that window ends."""

    corpus: Corpus
    source: Source
    end: Cursor


def open_corpus(settings: Settings, reading: Reading, world: World) -> Opening:
    """List the files of --train_file and read the first window. Only rank 0 needs access to the files."""
    names = listed(settings.train_file)
    shards = world.on_main_without_timeout(lambda: [shard for name in names for shard in find_shards(name, reading)])
    corpus = Corpus(first_few(names, 4), shards, reading, settings.shuffle_seed)
    with closing(corpus.windows(Cursor())) as windows:
        window = world.on_main_without_timeout(lambda: next(windows))
    return Opening(corpus, corpus.source_of(window), window.end)


def stream_of(opening: Opening, rows: Rows, task: Task, world: World) -> Stream:
    """Return the stream that follows `rows`, which are the first window's."""
    if rows.parts:
        first, second = rows.parts[:2]
        raise UserError(
            f"--streaming needs files with the same columns, but {first.source.name} is read as "
            f"{first.schema.description}, and {second.source.name} as {second.schema.description}. Convert one kind."
        )
    encode = _LaterEncoder(
        task, opening.corpus, rows.schema, typical_record(opening.source).fields, encoder_for(task, "train")
    )
    rows = replace(rows, source=replace(rows.source, name=opening.corpus.name))
    workers = max(1, worker_count(task.settings) // world.local_size)
    return Stream(opening.corpus, world, rows, opening.end, encode, _Usable(task), workers)


@dataclass
class _LaterEncoder:
    """Tokenises a later window's record as the first window's are, even if it has a column that none of those had."""

    task: Task
    corpus: Corpus
    schema: RowSchema
    # The first window's columns, each with a typical value.
    typical: Fields
    encode: Callable[[Example], Sequence[Row]]
    _with_columns: dict[frozenset[str], RowSchema] = field(default_factory=dict)

    def __call__(self, fields: Fields) -> Sequence[Row]:
        seen = {plain_name(str(name)) for name, value in self.typical.items() if not is_blank(value)}
        unseen = self.corpus.reading.columns - seen
        new = {name: value for name, value in fields.items() if plain_name(str(name)) in unseen and not is_blank(value)}
        if new and (key := frozenset(new)) not in self._with_columns:
            self._with_columns[key] = self._schema_with(new)
        return self.encode((self._with_columns[key] if new else self.schema).example(fields))

    def _schema_with(self, new: Fields) -> RowSchema:
        problem = BadRowError(
            f"it has the column {min(new)!r}, and the corpus's first rows are read as {self.schema.description}. Give "
            "all files the same columns"
        )
        try:
            with notices.held():
                schema = schema_for(self.task, "train", self.typical | new, self.corpus.name)
        except ToolkitError:
            raise problem from None
        if (schema.is_chat, schema.is_pair) != (self.schema.is_chat, self.schema.is_pair):
            raise problem
        return schema


@dataclass
class _Usable:
    """Leaves out the rows of a later window that training cannot use. Each kind of notice is shown only once."""

    task: Task
    _shown: set[str] = field(default_factory=set)

    def __call__(self, rows: Rows) -> Rows:
        with notices.held() as found:
            note_skipped(rows)
            rows = with_items(within_length(rows, self.task), "train", self.task)
            note_remarks(rows, "train")
        for notice in found:
            if (kind := _PARTICULARS.sub("", notice)) not in self._shown:
                self._shown.add(kind)
                notices.notify(f"Further on in the stream: {notice}")
        return rows
