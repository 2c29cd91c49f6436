"""Finds the tags that a token classifier is to learn, and aligns each row's tags with its tokens."""

import copy
import json
from bisect import bisect_left, bisect_right
from dataclasses import replace
from typing import Any, NamedTuple

from ds_toolkit.config.facts import CHECKED, TOKENS, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.examples import IGNORED, Example, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row
from ds_toolkit.data.schemas.labelled import naming_columns
from ds_toolkit.data.schemas.tagged import Span, Tagged, tag_columns
from ds_toolkit.data.survey import group_by_schema
from ds_toolkit.data.tags import OUTSIDE, Entity, TagSet, entities_in
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tokenize.encoder import LEARNT
from ds_toolkit.tokenize.labelled import LabelledEncoder, labelled_row
from ds_toolkit.tokenize.windows import windows_of, words_in
from ds_toolkit.utils.text import first_few

_USUAL_STRIDE, _MOST_TAGS = 128, 10_000
_INSIDE_A_WORD = "An entity starts or ends inside a word, so the whole word is learnt as that entity, in {rows}."


class TokenFlags(TaskFlags, task="token_classification"):
    """The flags of --task token_classification."""

    accepts = ("text_columns", "label_smoothing_factor")

    tag_names: list[str] | None = flag(None, "the names of the tags 0, 1, 2 and so on, if the file has none", TOKENS)
    stride: int | None = flag(
        None,
        "the tokens that two windows of a long text share (default: 128, or a quarter of a smaller window)",
        CHECKED | TOKENS,
        at_least=0,
    )


class Layout(NamedTuple):
    """Where a row's words and entities are. It is stored as JSON in `Row.record`."""

    text: str
    words: list[Span]
    # For each word, the index of its first token in the row's windows, which lie end to end. It is -1 if it has none.
    firsts: list[int]
    # The true entities, as ranges of characters. None if the row has no labels.
    entities: list[Entity] | None
    # Whether the file gave the words.
    has_words: bool

    @classmethod
    def of(cls, record: str | None) -> "Layout":
        layout = cls(*json.loads(record or ""))
        return layout._replace(entities=layout.entities and [Entity(*entity) for entity in layout.entities])

    def in_characters(self, entities: list[Entity]) -> list[Entity]:
        """Convert entities from ranges of words to ranges of characters."""
        return [Entity(self.words[start][0], self.words[end - 1][1], kind) for start, end, kind in entities]

    def described(self, entity: Entity) -> dict[str, Any]:
        return {
            "start": entity.start,
            "end": entity.end,
            "label": entity.type,
            "text": self.text[entity.start : entity.end],
        }


class TokenEncoder(LabelledEncoder):
    """Tokenises a text as the pipeline does, and gives every token its word's tag. A long text gets windows."""

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None) -> None:
        super().__init__(source, settings, Head.TOKEN_CLASSIFIER)
        self.flags, self.max_length = TokenFlags.of(settings), self.text_limit()
        if settings.source_prefix or settings.long_rows:
            name = "source_prefix" if settings.source_prefix else "long_rows"
            raise UserError(
                f"--{name} does nothing in token_classification, which reads each whole text as it is. Drop it."
            )
        if source.tokenizer is not None and not getattr(source.tokenizer, "is_fast", False):
            raise UserError("This model's tokenizer cannot say where its tokens are in a text. Use another model.")
        self.room = self.max_length - (source.tokenizer.num_special_tokens_to_add() if source.tokenizer else 0)
        self.stride = min(_USUAL_STRIDE, self.room // 4) if self.flags.stride is None else self.flags.stride
        if self.room < 1 or self.stride > self.room // 2:
            raise UserError(
                f"A window has {self.room} tokens, of which --stride may be half. Lower it, or raise --max_length."
            )
        has_head = source.head is Head.TOKEN_CLASSIFIER
        if not has_head and settings.do_train is False:
            raise UserError("This model has no trained token classifier. Train one first, with --train_file.")
        labels: Any = source.config.id2label
        self.tags = stored = TagSet(tuple(str(labels[index]) for index in sorted(labels)))
        keeps_head = has_head
        if training is not None:
            self.tags, keeps_head = self._choose_tags(training, stored if has_head else None)
            self.store_inputs()
        if replaces_head := source.head.has_labels and not keeps_head:
            self.announce_new_head(f"chooses among {first_few(stored.names, 5)}, which do not fit the rows")
        config: Any = copy.deepcopy(source.config)
        if settings.disable_dropout:
            # Without this entry, the heads of decoders have a dropout of 0.1.
            config.classifier_dropout = 0.0
        config.id2label = dict(enumerate(self.tags.names))
        config.label2id = {name: index for index, name in config.id2label.items()}
        self.source = replace(self.source, config=config, replaces_head=replaces_head)

    def _choose_tags(self, rows: Source, stored: TagSet | None) -> tuple[TagSet, bool]:
        """Read all rows. Return the labels to learn, and whether the head with the `stored` ones can be kept."""
        tags, declared, problem = set[str](), tuple(self.flags.tag_names or ()), None
        for files, schema, _ in group_by_schema(rows, lambda fields, name: self.recognise(fields, name, "train")):
            for record in files.read():
                try:
                    example: Any = schema.example(record.fields)
                except BadRowError as error:
                    problem = problem or files.refusal(record.place, error)
                    if not files.skips_bad_rows:
                        raise problem from None
                    continue
                tags.update(example.tags or (OUTSIDE, *(f"B-{entity.type}" for entity in example.entities)))
                declared = getattr(example.tags[0], "declared", declared) if example.tags else declared
                if len(tags) > _MOST_TAGS:
                    raise UserError(
                        f"{rows.name} has over {_MOST_TAGS:,} tags. Name the right column with --target_column."
                    )
        if problem and not tags:
            raise problem
        found, used = TagSet.for_tags(map(str, tags), declared), TagSet(tuple(tags))
        if stored and used.types <= stored.types and (stored.has_prefixes or not used.has_prefixes):
            return stored, True
        if len(used.types) < 2:
            raise UserError(f"Every word of {rows.name} has the tag {min(tags)}. Add rows with other tags.")
        # A head that `from_pretrained` has made has only default names, which the rows' names replace.
        return found, bool(stored and stored.names == tuple(f"LABEL_{index}" for index in range(len(found.names))))

    def facts(self) -> dict[str, str]:
        return {"tags": f"{len(self.tags.names):,}: {first_few(self.tags.names, 9)}"}

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        settings = naming_columns(self.settings, fields, self.inputs.text_columns, self.inputs.target_column)
        return tag_columns(fields, settings, source, split == "test").schema(
            split == "test", self.flags.tag_names or ()
        )

    def encode(self, example: Example) -> Row:
        assert isinstance(example, Tagged)
        (text,) = example.texts
        encoding = self.tokenizer(text, return_offsets_mapping=True, verbose=False)
        own = [index for index, sequence in enumerate(encoding.sequence_ids()) if sequence is not None]
        if not own:
            raise BadRowError("its text has no tokens. Remove the row")
        body = slice(own[0], own[-1] + 1)
        ids, offsets = encoding["input_ids"], encoding["offset_mapping"][body]
        opening, tokens, closing = ids[: body.start], ids[body], ids[body.stop :]
        layout = Layout(text, list(example.words or words_in(text, offsets)), [], None, example.words is not None)
        entities = (
            example.entities
            if example.tags is None
            else layout.in_characters(entities_in(example.tags, self.tags.joins_plain))
        )
        layout = layout._replace(firsts=[-1] * len(layout.words), entities=None if entities is None else list(entities))
        # A token of spaces belongs to the next word, and one after the last word to none.
        ends = [end for _, end in layout.words]
        word_of = [bisect_right(ends, start) for start, _ in offsets]
        by_word = self._word_labels(layout)

        row = labelled_row([], [], (1, 0), tokens_cut=0)
        row["branches"] = []
        for window, labelled in windows_of(len(tokens), self.room, self.stride):
            start, labels = len(row["input_ids"]) + len(opening) - window.start, [IGNORED] * len(window)
            for index in (index for index in labelled if word_of[index] < len(ends)):
                is_first = layout.firsts[word := word_of[index]] < 0
                layout.firsts[word] = start + index if is_first else layout.firsts[word]
                labels[index - window.start] = by_word[word][0 if is_first else 1]
            row["input_ids"] += opening + tokens[window.start : window.stop] + closing
            row["labels"] += [IGNORED] * len(opening) + labels + [IGNORED] * len(closing)
            row["branches"].append(len(opening) + len(window) + len(closing))
        row["source_size"] = row["prompt_size"] = len(row["input_ids"])
        row["items"], row["record"] = sum(label != IGNORED for label in row["labels"]), json.dumps(layout)
        starts, stops = {start for start, _ in layout.words}, set(ends)
        if any(start not in starts or end not in stops for start, end, _ in layout.entities or ()):
            row["remark"] = _INSIDE_A_WORD
        return row

    def _word_labels(self, layout: Layout) -> list[tuple[int, int]]:
        """Return the label of each word's first token, and the label of its other tokens."""
        if layout.entities is None:
            return [(IGNORED, IGNORED)] * len(layout.words)
        starts, ends = [start for start, _ in layout.words], [end for _, end in layout.words]
        places = [(OUTSIDE, True, True)] * len(starts)
        for start, end, kind in layout.entities:
            covered = range(bisect_left(starts, start), bisect_right(ends, end))
            if not layout.has_words:
                covered = range(bisect_right(ends, start), bisect_left(starts, end))
            for word in covered:
                places[word] = kind, word == covered[0], word == covered[-1]
        if unknown := {kind for kind, _, _ in places} - self.tags.types:
            known = first_few(sorted(self.tags.types), 9)
            raise BadRowError(
                f"it has the tag {min(unknown)[:40]!r}, and the model knows {known}. Correct it, or train on "
                "rows that have it"
            )
        labels = {place: (self.tags.index_of(*place), self.tags.index_of(place[0])) for place in set(places)}
        return [labels[place] for place in places]

    def target_of(self, row: Row) -> Any:
        layout = Layout.of(row["record"])
        if layout.entities is None:
            return None
        if layout.has_words:
            return [self.tags.names[first] for first, _ in self._word_labels(layout)]
        return [*map(layout.described, layout.entities)]

    def show(self, row: Row) -> str:
        pieces = self.tokenizer.convert_ids_to_tokens(row["input_ids"])
        names = [OUTSIDE if label == IGNORED else self.tags.names[label] for label in row["labels"]]
        return " ".join(
            piece + ("" if name == OUTSIDE else LEARNT.format(name)) for piece, name in zip(pieces, names, strict=True)
        )

    def probe_row(self, length: int) -> Row:
        return labelled_row(self.probe_tokens(length, seed=length), [], (length, 0), 0) | {"labels": [IGNORED] * length}
