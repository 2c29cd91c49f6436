"""Tokenises a query with each of its candidates. All these pairs form one row, because a listwise loss needs them."""

import copy
import json
from collections import Counter
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.config.facts import CHECKED, TOKENS, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.checksums import signed_checksum
from ds_toolkit.data.examples import Example, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.schemas.labelled import naming_columns
from ds_toolkit.data.schemas.ranked import RELEVANT, Ranked, ranking_columns
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import RELEVANCE_LABEL, Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.parts.classifier import Typed
from ds_toolkit.tokenize.encoder import LEARNT
from ds_toolkit.tokenize.labelled import LabelledEncoder, labelled_row


class RerankingFlags(TaskFlags, task="reranking"):
    """The flags of --task reranking."""

    accepts = ("text_columns",)

    reranking_loss: Literal["bce", "listwise"] | None = flag(
        None, "the loss (default: bce for pairs, listwise for triplets and lists)", CHECKED | TOKENS
    )
    max_negatives: int | None = flag(
        None, "train on only this many of a query's negatives, the first ones", CHECKED, at_least=1
    )


class Candidates(NamedTuple):
    """What a row says of its candidates. It is stored as JSON in `Row.record`."""

    # The number of tokens in each pair. The pairs lie end to end in `input_ids`, and their types in `segments`.
    lengths: list[int]
    # Empty if the row has no labels.
    relevance: list[float]
    is_list: bool = False
    is_listwise: bool = False

    @classmethod
    def of(cls, record: str | None) -> "Candidates":
        return cls(*json.loads(record or ""))


def pairs_of(row: Row) -> list[Typed]:
    bounds = pairwise(accumulate(Candidates.of(row["record"]).lengths, initial=0))
    return [(row["input_ids"][start:end], row["segments"][start:end]) for start, end in bounds]


class RerankingEncoder(LabelledEncoder):
    """Makes one row of a query and its candidates. The row's `checksum` identifies the query."""

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None) -> None:
        super().__init__(source, settings, Head.CLASSIFIER)
        self.flags, self.max_length = RerankingFlags.of(settings), self.text_limit()
        # The mean and the greatest length of a training pair.
        self._pair_lengths = float(self.max_length), self.max_length
        if settings.source_prefix or "source_prefix" in settings.given:
            self.inputs = replace(self.inputs, source_prefix=settings.source_prefix)
        keeps_head = source.head is Head.CLASSIFIER and source.config.num_labels == 1
        if not keeps_head and settings.do_train is False:
            raise UserError("This model has no trained head with one score. Train one first, with --train_file.")
        if replaces_head := source.head.has_labels and not keeps_head:
            self.announce_new_head(f"has {source.config.num_labels} outputs")
        config: Any = copy.deepcopy(source.config)
        if training is not None or not keeps_head:
            self.store_inputs()
            config.problem_type, config.id2label, config.label2id = None, {0: RELEVANCE_LABEL}, {RELEVANCE_LABEL: 0}
        self.source = replace(self.source, config=self.with_pad_token(config), replaces_head=replaces_head)

    def identity(self) -> object:
        return super().identity(), self.inputs.source_prefix

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        settings = naming_columns(self.settings, fields, self.inputs.text_columns, self.inputs.target_column)
        columns = ranking_columns(fields, settings, source, split == "test")
        return columns.schema(split == "test", self.flags.max_negatives if split == "train" else None)

    def encode(self, example: Example) -> Row:
        assert isinstance(example, Ranked)
        query, *candidates = example.texts
        prefixed = (self.inputs.source_prefix or "") + query
        encodings, cuts = zip(
            *(self.tokenise(self.max_length, text=prefixed, text_pair=text) for text in candidates), strict=True
        )
        self.require_end_token(encodings[0]["input_ids"])
        tokens, types = (
            [id_ for one in encodings for id_ in one.get(name, ())] for name in ("input_ids", "token_type_ids")
        )
        row = labelled_row(tokens, self.used_types(types), (len(tokens), 0), sum(cuts))
        relevance, is_listwise = list(example.relevance or ()), example.is_list and self.flags.reranking_loss != "bce"
        row["items"] = int(len(relevance) > 1 and any(relevance)) if is_listwise else len(relevance)
        row["record"] = json.dumps(
            Candidates([len(one["input_ids"]) for one in encodings], relevance, example.is_list, is_listwise)
        )
        row["checksum"] = signed_checksum(query.encode())
        return row

    def encode_all(self, example: Example) -> list[Row]:
        assert isinstance(example, Ranked)
        if self.flags.reranking_loss == "listwise" and not example.is_list:
            raise BadRowError("it is one pair, and --reranking_loss listwise needs a list. Drop the flag")
        return [self.encode(example)]

    def review(self, rows: Rows, split: str) -> None:
        if split != "train":
            return
        kinds, lengths = set[bool](), Counter[int]()
        for index, found in enumerate(map(Candidates.of, rows.values("record"))):
            lengths.update(found.lengths)
            kinds.update(value >= RELEVANT for value in found.relevance)
            if not found.is_listwise and max(found.relevance) > 1:
                raise UserError(
                    f"{rows.place_of(index)}: its relevance is {max(found.relevance):g}, and binary cross-entropy "
                    "needs 0 to 1. Scale the values, or add --task classification to regress on them."
                )
        self._pair_lengths = sum(length * count for length, count in lengths.items()) / lengths.total(), max(lengths)
        if len(kinds) < 2:
            lacking = "negatives" if True in kinds else "positives"
            raise UserError(f"{rows.source.name} has no {lacking}, so there is nothing to rank. Add some.")

    def parts_of(self, size: tuple[int, int], is_packed: bool) -> list[tuple[int, int]]:
        mean, longest = self._pair_lengths
        count = max(1, round(size[0] / mean))
        return [(-(-size[0] // count) if is_packed else min(size[0], longest), 0)] * count

    def groups_of(self, rows: Rows) -> NDArray[np.int64]:
        return rows.column("checksum")

    def why_unlearnt(self, is_cut: bool) -> str:
        return "a listwise loss needs two candidates. Add a negative, or use --reranking_loss bce."

    def target_of(self, row: Row) -> Any:
        found = Candidates.of(row["record"])
        return (found.relevance or None) if found.is_list else next(iter(found.relevance), None)

    def show(self, row: Row) -> str:
        lines = [self.spell(tokens) for tokens, _ in pairs_of(row)]
        for index, value in enumerate(Candidates.of(row["record"]).relevance):
            lines[index] += " " + LEARNT.format(f"{value:g}")
        return "\n".join(lines)

    def probe_row(self, length: int) -> Row:
        return self.classifier_probe(length) | {"record": json.dumps(Candidates([length], []))}
