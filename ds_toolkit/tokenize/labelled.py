"""Defines the base class that tokenises texts with labels or scores, for classification and sentence embeddings."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ds_toolkit.config.groups import Problem
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name
from ds_toolkit.data.labels import MULTIPLE, REGRESSION, LabelSpace, survey
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row
from ds_toolkit.data.schemas.labelled import Columns, labelled_columns, naming_columns
from ds_toolkit.data.survey import typical_record
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.models.stored.inputs import StoredInputs, configure_tokenizer
from ds_toolkit.tokenize.encoder import LEARNT, NO_LIMIT, Encoder
from ds_toolkit.utils.notices import notify


class LabelledEncoder(Encoder):
    """The base class for tokenising texts that have class labels or scores."""

    space: LabelSpace

    def __init__(self, source: ModelSource, settings: Settings, head: Head) -> None:
        super().__init__(source, settings, head)
        self._is_new_head = source.head is not head
        stored = StoredInputs() if self._is_new_head else source.stored_inputs
        # The columns that the model was trained on, unless this run's flags name others.
        self.inputs = replace(
            stored,
            text_columns=[settings.source_column]
            if settings.source_column
            else settings.text_columns or stored.text_columns,
            target_column=settings.target_column or stored.target_column,
        )

    def store_inputs(self) -> None:
        """Write this run's input settings, such as the length limit and the padding side, into the tokenizer's config.

        The saved tokenizer then prepares texts at inference as this run does in training.
        """
        if self.source.tokenizer is None:
            return
        self.tokenizer_settings = self.inputs.entry(self.source.head)
        if self.max_length < NO_LIMIT:
            self.tokenizer_settings["model_max_length"] = self.max_length
        if self._is_new_head:
            # Pad on the right, because padding on the left would move a text to other positions than in training.
            self.tokenizer_settings["padding_side"] = "right"
        configure_tokenizer(self.source.tokenizer, self.tokenizer_settings)

    def columns_in(self, fields: Fields, source: str, is_strict: bool = True) -> Columns:
        """Find a file's text, label and score columns.

        Columns that a flag names come first, then the columns that the model was trained on, and then well-known names.
        """
        settings = naming_columns(self.settings, fields, self.inputs.text_columns, self.inputs.target_column)
        return labelled_columns(fields, settings, source, is_strict)

    def announce_new_head(self, reason: str) -> None:
        """Tell the user why the model's head is replaced. Refuse that for an adapter, whose head cannot be."""
        if self.source.adapter:
            raise UserError("The adapter's head is for other labels. `ds-toolkit export` it, and train that.")
        notify(f"The model's head {reason}, so it is replaced.")

    def used_types(self, token_types: list[int]) -> list[int]:
        """Return a row's token type ids, or an empty list if they are all 0 or the model has no use for them."""
        return token_types if any(token_types) and getattr(self.source.config, "type_vocab_size", 0) > 1 else []

    def classifier_probe(self, length: int) -> Row:
        """Return a made-up row that a sequence classifier can run. An encoder-decoder's ends in its end token."""
        tokens = self.probe_tokens(length, seed=length)
        if self.source.config.is_encoder_decoder:
            tokens[-1] = self.source.config.eos_token_id
        return labelled_row(tokens, [], (length, 0), tokens_cut=0)

    def require_end_token(self, tokens: list[int]) -> None:
        if self.source.config.is_encoder_decoder and self.source.config.eos_token_id not in tokens:
            raise BadRowError("it has no end token, at which this model classifies. Use the model's tokenizer")

    def show_target(self, row: Row) -> str:
        score = row.get("score")
        names = [self.space.names[index] for index in row["labels"]] + ([] if score is None else [f"{score:g}"])
        return f"\n{LEARNT.format(', '.join(names))}" if names or self.space.problem == MULTIPLE else ""

    def target_of(self, row: Row) -> Any:
        """Return a row's score, class name or list of class names, or None if it has no target."""
        names = [self.space.names[index] for index in row["labels"]]
        if row.get("score") is not None or not row["items"]:
            return row.get("score")
        return names if self.space.problem == MULTIPLE else next(iter(names), None)

    def text_limit(self, stored: int | None = None) -> int:
        """Return the most tokens that a text may have: --max_length, or else the model's own limit at inference.

        RoBERTa and its relatives take 2 tokens fewer than their config says, because they reserve two position
        embeddings.
        """
        limit, usable = self.source.position_limit, getattr(self.source.tokenizer, "model_max_length", None)
        if limit and self.source.config.model_type.endswith(("roberta", "camembert", "mpnet", "longformer")):
            limit -= 2
        return self.length_of("max_length", min(stored or usable or NO_LIMIT, NO_LIMIT), limit)

    def choose_target(self, columns: Columns, source: str, prefers_score: bool) -> str | None:
        """Return the column that the model learns to predict.

        If a file has both a label and a score, tell the user which was chosen.
        """
        if columns.is_target_named or not (columns.label and columns.score):
            return columns.label or columns.score
        chosen, other = (columns.score, columns.label) if prefers_score else (columns.label, columns.score)
        if not (self.settings.value("problem_type") or self.settings.value("embedding_loss")):
            notify(f"Learning {chosen} in {source}. To learn {other} instead, add --target_column {other}.")
        return chosen

    def survey_column(self, rows: Source, column: str, problem: Problem | None, known: Sequence[str]) -> LabelSpace:
        """Read a whole label column, and return its classes or, for regression, its range.

        All rows are read, even under --max_train_samples. `known` holds the classes that the model already has.
        """

        def values() -> Iterator[Any]:
            for file in (file for file in rows.files if next(file.scan(), None)):
                name, fields = column, typical_record(file).fields
                if column not in by_plain_name(fields):
                    found = self.columns_in(fields, file.name)
                    name = str(found.score if problem == REGRESSION and found.score else found.label)
                for record in file.read():
                    # A bad row is reported later, when it is encoded.
                    with suppress(BadRowError):
                        yield by_plain_name(record.fields).get(name)

        return survey(
            values(), problem, self.settings.value("label_separator"), f"The column {column} of {rows.name}", known
        )


def labelled_row(tokens: list[int], segments: list[int], sizes: tuple[int, int], tokens_cut: int) -> Row:
    """Return a `Row` of these tokens for a classifier or an embedding model. The caller fills in the label or score.

    `sizes` is the pair of token counts that the scheduler reads from the row, as "source_size" and "target_size".
    """
    if not sizes[0]:
        raise BadRowError("its text has no tokens. Remove the row")
    return Row(
        input_ids=tokens,
        labels=[],
        segments=segments,
        source_size=sizes[0],
        target_size=sizes[1],
        items=0,
        prompt_size=len(tokens),
        reference=None,
        tokens_cut=tokens_cut,
    )
