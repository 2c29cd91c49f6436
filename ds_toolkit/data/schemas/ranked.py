"""Recognises the columns of a reranker's data: a query, candidate texts, and how relevant each candidate is."""

import re
from dataclasses import dataclass
from typing import Any

from ds_toolkit.config.groups import DataSettings
from ds_toolkit.data.class_names import as_stored
from ds_toolkit.data.examples import Labelled, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, is_blank, plain_name, structured
from ds_toolkit.data.labels import is_positive, number_in
from ds_toolkit.data.names import CANDIDATES, POSITIVES, QUERIES, RELEVANCES
from ds_toolkit.data.records import columns_of, require_column
from ds_toolkit.data.schemas.labelled import labelled_columns, raw_text
from ds_toolkit.errors import UserError

# A candidate counts as a positive from this relevance on.
RELEVANT = 0.5
_NEGATIVES = re.compile(r"(hard_)?neg(ative)?s?(_?\d+|_passages)?")


@dataclass(frozen=True)
class Ranked(Labelled):
    """A query and its candidates, which are the first and the other `texts`."""

    # One value for each candidate, or None if the row has no labels.
    relevance: tuple[float, ...] | None = None
    # False for a row that is one pair.
    is_list: bool = False


@dataclass(frozen=True)
class RankingColumns:
    """The columns of a query and its candidates. Either `relevance` labels the candidates, or they are positives."""

    query: str
    candidates: str
    negatives: tuple[str, ...] = ()
    relevance: str | None = None

    def schema(self, is_test: bool, most_negatives: int | None) -> RowSchema:
        def build(fields: Fields) -> Ranked:
            query, (texts, is_list) = raw_text(fields.get(self.query), self.query), _texts(fields, self.candidates)
            relevance: list[float] | None = None
            if self.negatives:
                negatives = [text for name in self.negatives for text in _texts(fields, name)[0]]
                texts, relevance, is_list = texts + negatives, [1.0] * len(texts) + [0.0] * len(negatives), True
            elif self.relevance and not (is_test and is_blank(fields.get(self.relevance))):
                relevance = self._relevance(fields.get(self.relevance), len(texts))
            if is_list and relevance is not None and max(relevance, default=0) < RELEVANT and not is_test:
                raise BadRowError("its query has no positive. Give a text that matches the query, or remove the row")
            if not texts:
                raise BadRowError(f"{self.candidates!r} is empty. Fill it in, or remove the row")
            if relevance and most_negatives is not None and is_list:
                surplus = set([at for at, value in enumerate(relevance) if value < RELEVANT][most_negatives:])
                texts = [text for at, text in enumerate(texts) if at not in surplus]
                relevance = [value for at, value in enumerate(relevance) if at not in surplus]
            return Ranked((query, *texts), relevance=tuple(relevance) if relevance else None, is_list=is_list)

        texts = (self.query, self.candidates, *self.negatives)
        description = ", ".join(texts) + (f" -> {self.relevance}" if self.relevance else "")
        limit = "" if most_negatives is None else f", with up to {most_negatives} negatives"
        return RowSchema(description + limit, build, (*texts, self.relevance))

    def _relevance(self, cell: Any, count: int) -> list[float]:
        values = listed if isinstance(listed := structured(cell), list | tuple) else [cell]
        if count and len(values) != count:
            raise BadRowError(
                f"it has {count} candidates and {len(values)} values in {self.relevance!r}. Give one for each"
            )
        found = [*map(relevance_of, values)] if count else []
        if None in found:
            raise BadRowError(
                f"{self.relevance!r} is {str(values[found.index(None)])[:40]!r}. Give 1 for a match, 0 for none, or a "
                "grade that is not negative"
            )
        return [value or 0.0 for value in found]


def relevance_of(value: Any) -> float | None:
    """Read a label or a score as a relevance: a number that is not negative. Return None if it is none."""
    if (truth := is_positive(str(value))) is not None:
        return float(truth)
    number = number_in(as_stored(value))
    return number if number is not None and number >= 0 else None


def _texts(fields: Fields, column: str) -> tuple[list[str], bool]:
    """Return the texts in a cell, and whether it holds a list. A passage may be a dict with a title and a text."""
    cell = fields.get(column)
    parsed = structured(cell)
    # A text such as "[1]" is not a list of texts.
    is_list = isinstance(cell, list | tuple) or (
        isinstance(parsed, list) and all(isinstance(member, str | dict) for member in parsed)
    )
    texts = []
    for member in parsed if is_list else [] if is_blank(cell) else [cell]:
        title, text = (member.get("title"), member.get("text")) if isinstance(member, dict) else (None, member)
        texts.append((f"{title} " if title else "") + raw_text(text, column))
    return texts, is_list


def well_known_columns(columns: Fields) -> RankingColumns | None:
    """Return the columns of a file whose normalised column names show that it is for a reranker, or else None."""
    query, positives, candidates, relevance = (
        next((name for name in names if name in columns), None)
        for names in (QUERIES, POSITIVES, CANDIDATES, RELEVANCES)
    )
    negatives = tuple(filter(_NEGATIVES.fullmatch, columns))
    if query and positives and negatives:
        return RankingColumns(query, positives, negatives)
    return RankingColumns(query, candidates, relevance=relevance) if query and candidates else None


def ranking_columns(fields: Fields, settings: DataSettings, source: str, is_test: bool) -> RankingColumns:
    """Find a reranker's columns, from --text_columns and --target_column or else from well-known names."""
    columns, found = by_plain_name(fields), columns_of(source, fields)
    chosen = None if settings.text_columns else well_known_columns(columns)
    if chosen is None:
        labelled = labelled_columns(fields, settings, source, is_strict=not is_test)
        if len(labelled.texts) < 2:
            raise UserError(f"{found}, and a reranker needs a query and its candidates. Name them with --text_columns.")
        query, candidates, *negatives = labelled.texts
        chosen = RankingColumns(
            query, candidates, tuple(negatives), None if negatives else labelled.label or labelled.score
        )
    elif settings.target_column and not (is_test and plain_name(settings.target_column) not in columns):
        require_column(target := plain_name(settings.target_column), "--target_column", columns, found)
        chosen = RankingColumns(chosen.query, chosen.candidates, relevance=target)
    if not (is_test or chosen.negatives or chosen.relevance):
        raise UserError(
            f"{found}, and a reranker also needs texts that do not match. Add a column `negative`, or name the labels "
            "with --target_column."
        )
    return chosen
