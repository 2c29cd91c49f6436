"""Recognises the text, label and score columns of data for classification and embedding models."""

import re
from dataclasses import dataclass, replace

from ds_toolkit.config.groups import DataSettings
from ds_toolkit.data.examples import TOKEN_COLUMNS, Labelled, RowSchema, tokens_in
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, is_blank, plain_name, structured, text_in
from ds_toolkit.data.names import CHATS, FALLBACK_TEXTS, LABELS, PAIRS, SCORES, SINGLES, SOURCE_TARGET_PAIRS, TRIPLETS
from ds_toolkit.data.records import columns_of, require_column
from ds_toolkit.errors import UserError

# The roles that a text can have for an embedding model. The model may have a different prompt for each role.
QUERY, DOCUMENT, PLAIN = "query", "document", "default"
_ROLE_OF_SINGLE_COLUMN = dict.fromkeys(("query", "question", "anchor"), QUERY) | dict.fromkeys(
    ("document", "passage", "positive", "pos"), DOCUMENT
)
_SYMMETRIC_PAIRS = (("premise", "hypothesis"), ("text", "text_pair"))
# FlagEmbedding's list columns. In a CSV file, such a list is stored as text.
_LIST_COLUMNS = ("pos", "neg")


@dataclass(frozen=True)
class Compared(Labelled):
    """An example for an embedding model. Its texts are the anchor, then the positives, and then the negatives."""

    positives: int = 1
    # The role of the first text, and the role of all other texts.
    roles: tuple[str, str] = (PLAIN, PLAIN)


@dataclass(frozen=True)
class Columns:
    """The columns that hold a row's texts, label and score."""

    # Empty for tokenised rows.
    texts: tuple[str, ...]
    label: str | None
    score: str | None
    # Whether a flag named the label or score column, either in this run or in the run that trained the model.
    is_target_named: bool = False

    @property
    def roles(self) -> tuple[str, str]:
        """The embedding role of a row's first text, and the role of its other texts: "query", "document" or "default".

        Usually the first text is a query and the other texts are documents. Symmetric columns, such as sentence1 and
        sentence2, get "default" for both.
        """
        if len(self.texts) < 2:
            return _ROLE_OF_SINGLE_COLUMN.get("".join(self.texts), PLAIN), PLAIN
        stems = {re.sub(r"_?\d+$|_[ab]$", "", name) for name in self.texts[:2]}
        return (PLAIN, PLAIN) if len(stems) == 1 or self.texts[:2] in _SYMMETRIC_PAIRS else (QUERY, DOCUMENT)

    def schema(self, target: str | None, compares: bool = False) -> RowSchema:
        """Return the `RowSchema` that reads these text, label and score columns.

        `target` is the column that the model learns to predict, if any. A row without a value in that column is
        refused.

        With `compares`, the examples are for an embedding model. A cell may then hold a list of texts, except in the
        first text column.
        """
        roles = self.roles

        def build(fields: Fields) -> Labelled:
            label, score = (fields.get(name) if name else None for name in (self.label, self.score))
            if not target:
                # A test file may have the column, and leave it empty.
                label, score = (None if is_blank(value) else value for value in (label, score))
            elif fields.get(target) is None:
                raise BadRowError(f"{target!r} is missing. Fill it in, or remove the row")
            if compares:
                texts, positives = _compared_texts(fields, self.texts)
                return Compared(texts, label, score, positives=positives, roles=roles)
            texts = tuple(raw_text(fields.get(name), name) for name in self.texts)
            return Labelled(texts, label, score, None if texts else tokens_in(fields, has_labels=False))

        read = (*(self.texts or TOKEN_COLUMNS), self.label, self.score)
        targets = ", ".join(filter(None, (self.label, self.score)))
        return RowSchema((", ".join(self.texts) or "tokenised") + (f" -> {targets}" if targets else ""), build, read)


def raw_text(value: object, column: str) -> str:
    """Validate a text and return it unchanged.

    It gets no Unicode normalisation, because the tokenizer gets raw text at inference too.
    """
    text_in({column: value}, column)
    return str(value)


def _listed(fields: Fields, column: str) -> list[object] | None:
    """Return the texts of a cell that holds a list, or None if the cell holds anything else."""
    value = fields.get(column)
    if column in _LIST_COLUMNS and isinstance(value, str):
        parsed = structured(value)
        return parsed if isinstance(parsed, list) and all(isinstance(text, str) for text in parsed) else None
    return list(value) if isinstance(value, list | tuple) else None


def _compared_texts(fields: Fields, columns: tuple[str, ...]) -> tuple[tuple[str, ...], int]:
    """Return all texts of a row for an embedding model, and the number of positives among them.

    The texts are in the order anchor, positives, negatives.
    """
    first, *later = columns
    texts = [raw_text(fields.get(first), first)]
    positives = _listed(fields, later[0]) if later else None
    if positives == []:
        raise BadRowError(f"{later[0]!r} is an empty list. Give a text that matches, or remove the row")
    for name in later:
        members = _listed(fields, name)
        if members is None:
            # A row whose positives are a list may have no negatives.
            members = [] if positives and is_blank(fields.get(name)) else [fields.get(name)]
        texts += [raw_text(member, name) for member in members]
    return tuple(texts), len(positives) if positives else 1


def naming_columns(settings: DataSettings, fields: Fields, texts: list[str] | None, target: str | None) -> DataSettings:
    """Return `settings` with --text_columns and --target_column defaulting to the model's training columns.

    `texts` and `target` are the names of those columns. A flag that the user has set is kept. A flag also stays unset
    if the data file lacks its columns, as judged by the typical row `fields`.
    """
    present = by_plain_name(fields).keys()
    if texts and not (settings.text_columns or settings.source_column) and present >= {*map(plain_name, texts)}:
        settings = replace(settings, text_columns=texts)
    if target and not settings.target_column and plain_name(target) in present:
        settings = replace(settings, target_column=target)
    return settings


def labelled_columns(fields: Fields, settings: DataSettings, source: str, is_strict: bool = True) -> Columns:
    """Find a file's text, label and score columns, from flags such as --text_columns or else from well-known names.

    If a flag names a column that the file lacks, raise `UserError`. With `is_strict=False`, ignore that flag instead.
    """
    columns, found = by_plain_name(fields), columns_of(source, fields)
    texts = tuple(map(plain_name, settings.text_columns or filter(None, [settings.source_column])))
    target = plain_name(settings.target_column) if settings.target_column else None
    if not texts or not (is_strict or columns.keys() >= set(texts)):
        texts = _recognised_texts(columns.keys() - {target}, found)
    for name in texts:
        require_column(name, "--text_columns" if settings.text_columns else "--source_column", columns, found)
    if target and is_strict:
        require_column(target, "--target_column", columns, found)
    free = columns.keys() - set(texts)
    if target in free:
        if target in SCORES:
            return Columns(texts, None, target, is_target_named=True)
        return Columns(texts, target, next((name for name in SCORES if name in free), None), is_target_named=True)
    label = next(filter(None, (_only(names, free, found) for names in (*LABELS, ("target",)))), None)
    return Columns(texts, label, _only(SCORES, free, found))


def looks_labelled(fields: Fields) -> bool:
    """Return whether the rows are texts with a label or a score, rather than data for a language model."""
    columns = by_plain_name(fields)
    is_for_generation = any(set(pair) <= columns.keys() for pair in SOURCE_TARGET_PAIRS) or bool(
        columns.keys() & {*CHATS, "instruction"}
    )
    targets = [columns[name] for names in (*LABELS, SCORES) for name in names if name in columns]
    if "input_ids" in columns:
        return any(not isinstance(value, list) for value in targets)
    is_paired = any(set(names) <= columns.keys() for names in PAIRS)
    # A score does not count as a label here, because a pretraining corpus often has a quality score.
    has_label = any(name in columns for names in LABELS for name in names)
    return not is_for_generation and (is_paired or (has_label and bool(columns.keys() & set(SINGLES))))


def _only(names: tuple[str, ...], columns: set[str], found: str) -> str | None:
    """Return whichever of `names` is among a file's columns, or None. Raise `UserError` if several of them are."""
    present = [name for name in names if name in columns]
    if len(present) > 1:
        raise UserError(f"{found}, and the label could be {' or '.join(present)}. Name it with --target_column.")
    return present[0] if present else None


def _recognised_texts(columns: set[str], found: str) -> tuple[str, ...]:
    if "input_ids" in columns:
        return ()
    # Next to a `text` or `input` column, `target` is a label and not a second text.
    answers = tuple(pair for pair in SOURCE_TARGET_PAIRS if pair[1] != "target" or not columns & {"text", "input"})
    for kinds in (TRIPLETS, PAIRS, answers, zip(SINGLES), zip(FALLBACK_TEXTS)):
        present = [names for names in kinds if columns.issuperset(names)]
        if len(present) > 1:
            readings = " or ".join(" with ".join(names) for names in present)
            raise UserError(f"{found}, and the text could be {readings}. Name it with --text_columns.")
        if present:
            return present[0]
    raise UserError(f"{found}, and none is recognised as a text. Name them with --text_columns and --target_column.")
