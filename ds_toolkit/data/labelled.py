"""Recognising the columns of texts that are classified or compared."""

from dataclasses import dataclass

from ds_toolkit.config.groups import DataSettings
from ds_toolkit.data.examples import TOKEN_COLUMNS, Labelled, Shape, tokens_in
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, is_blank, plain_name, text_in
from ds_toolkit.data.names import ANSWERED, CHATS, LABELS, LAST_RESORTS, PAIRS, SCORES, SINGLES, TRIPLETS
from ds_toolkit.data.records import columns_of, require_column
from ds_toolkit.errors import UserError


@dataclass(frozen=True)
class Columns:
    """The columns that hold a row's texts, label and score."""

    # Empty for tokenised rows.
    texts: tuple[str, ...]
    label: str | None
    score: str | None

    def shape(self, learnt: str | None) -> Shape:
        """The shape that reads these columns. `learnt` is the column that every row must fill."""

        def build(fields: Fields) -> Labelled:
            label, score = (fields.get(name) if name else None for name in (self.label, self.score))
            if not learnt:
                # A test file may have the column, and leave it empty.
                label, score = (None if is_blank(value) else value for value in (label, score))
            elif fields.get(learnt) is None:
                raise BadRowError(f"{learnt!r} is missing. Fill it in, or remove the row")
            texts = tuple(text_in(fields, name) for name in self.texts)
            return Labelled(texts, label, score, None if texts else tokens_in(fields, has_labels=False))

        read = (*(self.texts or TOKEN_COLUMNS), self.label, self.score)
        targets = ", ".join(filter(None, (self.label, self.score)))
        return Shape((", ".join(self.texts) or "tokenised") + (f" -> {targets}" if targets else ""), build, read)


def labelled_columns(fields: Fields, settings: DataSettings, source: str, is_strict: bool = True) -> Columns:
    """Find the columns of texts, labels and scores.

    Unless `is_strict`, a file that lacks the named columns may have recognised ones.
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
        scores = [name for name in SCORES if name in free]
        return Columns(texts, None, target) if target in scores else Columns(texts, target, next(iter(scores), None))
    label = next(filter(None, (_only(names, free, found) for names in (*LABELS, ("target",)))), None)
    return Columns(texts, label, _only(SCORES, free, found))


def looks_labelled(fields: Fields) -> bool:
    """Whether the rows are texts with a label or a score, and nothing that a language model would learn."""
    columns = by_plain_name(fields)
    is_for_generation = any(set(pair) <= columns.keys() for pair in ANSWERED) or bool(
        columns.keys() & {*CHATS, "instruction"}
    )
    targets = [columns[name] for names in (*LABELS, SCORES) for name in names if name in columns]
    if "input_ids" in columns:
        return any(not isinstance(value, list) for value in targets)
    is_paired = any(set(names) <= columns.keys() for names in PAIRS)
    # A corpus often has a quality score beside its texts.
    has_label = any(name in columns for names in LABELS for name in names)
    return not is_for_generation and (is_paired or (has_label and bool(columns.keys() & set(SINGLES))))


def _only(names: tuple[str, ...], columns: set[str], found: str) -> str | None:
    present = [name for name in names if name in columns]
    if len(present) > 1:
        raise UserError(f"{found}, and the label could be {' or '.join(present)}. Name it with --target_column.")
    return present[0] if present else None


def _recognised_texts(columns: set[str], found: str) -> tuple[str, ...]:
    if "input_ids" in columns:
        return ()
    # Beside a text, `target` is a label.
    answers = tuple(pair for pair in ANSWERED if pair[1] != "target" or not columns & {"text", "input"})
    for kinds in (TRIPLETS, PAIRS, answers, zip(SINGLES), zip(LAST_RESORTS)):
        present = [names for names in kinds if columns.issuperset(names)]
        if len(present) > 1:
            readings = " or ".join(" with ".join(names) for names in present)
            raise UserError(f"{found}, and the text could be {readings}. Name it with --text_columns.")
        if present:
            return present[0]
    raise UserError(f"{found}, and none is recognised as a text. Name them with --text_columns and --target_column.")
