"""What classification and sentence embeddings share."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ds_toolkit.config.groups import Problem
from ds_toolkit.data.fields import BadRowError, by_plain_name
from ds_toolkit.data.labelled import Columns, labelled_columns
from ds_toolkit.data.labels import MULTIPLE, REGRESSION, LabelSpace, survey
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row
from ds_toolkit.data.survey import typical_record
from ds_toolkit.tasks.text import LEARNT, TextTask

logger = logging.getLogger(__name__)

_USUAL_MAX_LENGTH = 512


class LabelledTask(TextTask):
    """A task that learns from texts with labels or scores."""

    has_loss_pass = False
    space: LabelSpace

    def show_target(self, row: Row) -> str:
        score = row.get("score")
        names = [self.space.names[index] for index in row["labels"]] + ([] if score is None else [f"{score:g}"])
        return f"\n{LEARNT.format(', '.join(names))}" if names or self.space.problem == MULTIPLE else ""

    def target_of(self, row: Row) -> Any:
        names = [self.space.names[index] for index in row["labels"]]
        if row.get("score") is not None or not row["items"]:
            return row.get("score")
        return names if self.space.problem == MULTIPLE else next(iter(names), None)

    def text_limit(self, stored: int | None = None) -> int:
        """The most tokens that a text may have.

        RoBERTa's config counts two positions that no token can take, and only its tokenizer knows.
        """
        limit, usable = self.source.position_limit, getattr(self.source.tokenizer, "model_max_length", None)
        if limit and self.source.config.model_type.endswith(("roberta", "camembert", "mpnet", "longformer")):
            limit -= 2
        return self.length_of(
            "max_length", stored or min(usable or _USUAL_MAX_LENGTH, limit or _USUAL_MAX_LENGTH), limit
        )

    def choose_target(self, columns: Columns, source: str, prefers_score: bool) -> str | None:
        """The column to learn. It says so where the rows have two, and no flag has chosen."""
        settings = self.settings
        if settings.target_column or not (columns.label and columns.score):
            return columns.label or columns.score
        chosen, other = (columns.score, columns.label) if prefers_score else (columns.label, columns.score)
        if not (settings.problem_type or settings.embedding_loss):
            logger.info(f"Learning {chosen} in {source}. To learn {other} instead, add --target_column {other}.")
        return chosen

    def survey_column(self, rows: Source, column: str, problem: Problem | None) -> LabelSpace:
        """Find the classes of all rows, so that they do not depend on --max_train_samples."""

        def values() -> Iterator[Any]:
            for file in (file for file in rows.files if next(file.scan(), None)):
                name, fields = column, typical_record(file).fields
                if column not in by_plain_name(fields):
                    own = labelled_columns(fields, self.settings, file.name)
                    name = str(own.score if problem == REGRESSION and own.score else own.label)
                for record in file.read():
                    # Encoding names a bad row.
                    with suppress(BadRowError):
                        yield by_plain_name(record.fields).get(name)

        return survey(values(), problem, self.settings.label_separator, f"The column {column} of {rows.name}")


def labelled_row(tokens: list[int], segments: list[int], sizes: tuple[int, int], tokens_cut: int) -> Row:
    """Make a row that has no target so far."""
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
