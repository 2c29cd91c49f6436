"""Scores generated answers: as text, as labels if the answers are labels, and with the functions of --metrics."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.data.examples import Chat, as_prompt, question_of
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import UserError
from ds_toolkit.metrics import answer_labels, text
from ds_toolkit.metrics.scorer import Scorer, joined, mean_scorer, on_some_rows
from ds_toolkit.rl.built_in_rewards import require_number
from ds_toolkit.rl.rewards import Rewards
from ds_toolkit.tokenize.encoder import Encoder

# The key in the tokenizer's config under which a model keeps the labels that it was trained to answer with.
LABELS_KEY = "ds_toolkit_answer_labels"


class AnswerScores:
    """Compares generated answers with the rows' reference answers. Call `review` on each split first."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._functions = encoder, Rewards(encoder.settings, flag="metrics")
        self._stored: dict[str, Any] = getattr(encoder.source.tokenizer, "init_kwargs", {})
        stored_labels = self._stored.get(LABELS_KEY)
        self.labels: list[str] = [*map(str, stored_labels)] if isinstance(stored_labels, list) else []
        # What the functions of --metrics get for each row, by the fingerprint of the row's source and the row's number.
        self._records: dict[tuple[str, int], dict[str, Any]] = {}

    @property
    def names(self) -> tuple[str, ...]:
        return (*self._functions.names, *(answer_labels.NAMES if self.labels else ()), *text.NAMES)

    def review(self, rows: Rows, split: str) -> None:
        if split == "train" or not self.labels:
            self._find_labels(rows, is_training=split == "train")
        if split != "train" and self._functions.names:
            self._prepare_functions(rows)

    def _find_labels(self, rows: Rows, is_training: bool) -> None:
        """Decide whether the answers are labels. The labels of training rows are saved with the model."""
        # Free text shows in the first rows, which spares a pass over a large corpus.
        first = rows.select(np.arange(min(len(rows), 2 * answer_labels.MOST_LABELS))).distinct("reference")
        answers = rows.distinct("reference") if len(first) <= answer_labels.MOST_LABELS else first
        if answers == [None]:
            return
        self.labels = answer_labels.labels_among(answers, len(rows))
        if is_training and self.labels:
            self._stored[LABELS_KEY] = self.labels
        elif is_training:
            self._stored.pop(LABELS_KEY, None)

    def _prepare_functions(self, rows: Rows) -> None:
        """Read the rows' columns now, since the file may change later. Try the functions, so that they fail early."""
        for key, (fields, example) in zip(_keys(rows), rows.raw_examples(), strict=True):
            prompt = as_prompt(example)
            turns = prompt.messages if isinstance(prompt, Chat) and not prompt.is_from_pair else None
            self._records[key] = {"prompt": turns or question_of(example), "turns": turns, "columns": fields}
        references = rows.values("reference")
        for index, reference in enumerate(references if self._functions.need_numbers else []):
            try:
                require_number(reference)
            except BadRowError as error:
                raise UserError(f"{rows.place_of(index)}: {error}.") from None
        self.function_values([references[0] or ""], rows.select(np.arange(1)))

    def scorer(self, answers: list[str], rows: Rows) -> Scorer:
        scorers = [mean_scorer(self.function_values(answers, rows))]
        found, expected, has_reference = _with_references(answers, rows)
        if expected and answer_labels.mostly_in(expected, self.labels):
            scorers.append(on_some_rows(answer_labels.label_scorer(found, expected, self.labels), has_reference))
        if expected:
            language = self._encoder.settings.target_lang
            scorers.append(on_some_rows(text.text_scorer(found, expected, language), has_reference))
        return joined(scorers)

    def confusions(self, answers: list[str], rows: Rows) -> list[tuple[str, str, int]]:
        found, expected, _ = _with_references(answers, rows)
        is_labelled = answer_labels.mostly_in(expected, self.labels)
        return answer_labels.confusions(found, expected, self.labels) if is_labelled else []

    def function_values(self, answers: list[str], rows: Rows) -> dict[str, NDArray[np.float64]]:
        """Return each row's value under each function of --metrics. It is NaN where the function returned None."""
        if not self._functions.names:
            return {}
        references = zip(_keys(rows), rows.values("reference"), strict=True)
        records = [self._records[key] | {"answer": reference} for key, reference in references]
        judged = zip(map(rows.place_of, range(len(rows))), records, answers, strict=True)
        values = self._functions.of_answers(judged, self._encoder.tokenizer)
        return dict(zip(self._functions.names, values.T, strict=True))


def _keys(rows: Rows) -> list[tuple[str, int]]:
    return [(part.fingerprint, number) for part in rows.each_source for number in part.values("number")]


def _with_references(answers: list[str], rows: Rows) -> tuple[list[str], list[str], NDArray[np.bool_]]:
    """Return the answers and the references of the rows that have a reference, and a mask of those rows."""
    references = rows.values("reference")
    found = [answer for answer, reference in zip(answers, references, strict=True) if reference is not None]
    has_reference = np.array([reference is not None for reference in references])
    return found, [reference for reference in references if reference is not None], has_reference
