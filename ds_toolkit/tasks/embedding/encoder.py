"""Chooses an embedding model's loss from the columns of the training data, and tokenises the rows."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, Literal

from ds_toolkit.config.facts import CHECKED, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.class_names import ClassName
from ds_toolkit.data.examples import Example, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, number_of
from ds_toolkit.data.labels import REGRESSION, SINGLE, LabelSpace, as_negative_and_positive, score_of
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.schemas.labelled import Compared
from ds_toolkit.data.survey import typical_record
from ds_toolkit.errors import UserError, require_extra
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.models.stored import inputs as stored_inputs
from ds_toolkit.models.stored.files import read_model_json
from ds_toolkit.models.stored.sentence import SentenceRecipe, classes_in
from ds_toolkit.tasks.embedding.in_batch import Ranking, RowTexts
from ds_toolkit.tokenize.encoder import NO_LIMIT
from ds_toolkit.tokenize.labelled import LabelledEncoder, labelled_row
from ds_toolkit.tokenize.sentence_tokens import SentenceTokens, lower_case
from ds_toolkit.utils.notices import notify

# The default details of a row: its number of positives, and how many tokens pooling skips in its first text and in each
# later text. Only a row whose details differ from these stores them, in its `record` field.
_USUAL_DETAILS = {"positives": 1, "unpooled": [0, 0]}
_ROWS_AT_A_TIME = 1000


class EmbeddingFlags(TaskFlags, task="embedding"):
    """The flags of --task embedding, which choose the loss and how token states are pooled into one vector."""

    accepts = ("text_columns",)

    embedding_loss: Literal["softmax", "cosine", "in_batch"] | None = flag(
        None, "the loss (default: softmax for class labels, cosine for scores, in_batch without labels)", CHECKED
    )
    similarity_scale: float = flag(20.0, "in_batch: logits are cosine similarities times this", CHECKED, at_least=0)
    pooling: Literal["mean", "cls", "max", "lasttoken"] | None = flag(
        None, "how a plain model's token states are pooled (default: mean, or lasttoken for a decoder)", CHECKED
    )


class EmbeddingEncoder(LabelledEncoder):
    """Tokenises an embedding model's rows: pairs, triplets, or a query with lists of positives and negatives.

    The tokens of all of a row's texts are stored end to end, together with each text's length.
    """

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None) -> None:
        super().__init__(source, settings, Head.NONE)
        self.flags = EmbeddingFlags.of(settings)
        require_extra("sentence_transformers", "embedding")
        if source.sentence and self.flags.pooling:
            raise UserError("This is a sentence-transformers model, which has its own pooling. Drop --pooling.")
        is_decoder = not (source.is_encoder or source.config.is_encoder_decoder)
        recipe = source.sentence or SentenceRecipe(
            pooling=self.flags.pooling or ("lasttoken" if is_decoder else "mean")
        )
        recipe.check()
        self.max_length = self.text_limit(recipe.encoder_settings.get("max_seq_length"))
        has_prefix = settings.source_prefix or "source_prefix" in settings.given
        recipe = recipe.with_prompts(settings.source_prefix if has_prefix else None)
        if recipe.encoder_settings.get("do_lower_case") and source.tokenizer is not None:
            lower_case(source.tokenizer)
        self.loss: str | None = "softmax" if recipe.classes else None
        self.space = LabelSpace(SINGLE, recipe.classes)
        self.learns_label = False
        if training is not None:
            self._choose_loss(training, recipe.classes)
            self.store_inputs()
        self._may_change_loss = (
            self.loss == "in_batch" and source.resumed is not None and _counted_copies_as_negatives(source.resumed)
        )
        if "similarity_scale" in settings.given and self.loss != "in_batch":
            raise UserError("--similarity_scale is for in-batch negatives. Drop it, or add --embedding_loss in_batch.")
        if source.tokenizer is not None and source.tokenizer.pad_token is None:
            # Set the pad token on the tokenizer itself, because sentence-transformers pads with the saved tokenizer.
            source.tokenizer.pad_token = source.tokenizer.eos_token
        lengths = {"max_seq_length": self.max_length} if self.max_length < NO_LIMIT else {}
        classes = tuple(map(str, self.space.names)) if self.loss == "softmax" else ()
        if recipe.classes and classes != recipe.classes:
            fate = f"replaced by one for {self.space.describe()}" if classes else f"dropped, as the loss is {self.loss}"
            notify(f"The model's softmax classifier for {LabelSpace(SINGLE, recipe.classes).describe()} is {fate}.")
        self.recipe = replace(recipe, classes=classes, encoder_settings=recipe.encoder_settings | lengths)
        self.source = replace(self.source, sentence=self.recipe)
        self.settings = settings.updated({"embedding_loss": self.loss})

    def _choose_loss(self, rows: Source, stored_classes: tuple[str, ...]) -> None:
        loss = self.flags.embedding_loss
        columns = self.columns_in(typical_record(rows).fields, rows.name)
        width = len(columns.texts)
        target = self.choose_target(columns, rows.name, prefers_score=loss != "softmax")
        if width < 2:
            raise UserError(
                f"Embeddings are learnt from pairs or triplets, and {rows.name} has one text a row. Name more with "
                "--text_columns, or use --task classification."
            )
        if loss == "in_batch" or (loss is None and target is None):
            self.loss = "in_batch"
            if target:
                self._require_matches(rows, target)
            if width == 2 and self.settings.global_batch_size == 1:
                raise UserError("In a step of one pair there are no negatives. Raise --global_batch_size.")
            return
        if target is None or width > 2:
            raise UserError(
                f"The softmax and cosine losses take two texts with a label or a score, and {rows.name} has "
                f"{columns.schema(None).description}. Name the columns, or use --embedding_loss in_batch."
            )
        problem = SINGLE if loss == "softmax" else REGRESSION if loss == "cosine" or target == columns.score else None
        # Keep the classes of an existing classifier if they include all of the rows' classes. That classifier is the
        # resumed checkpoint's if there is one, and otherwise the model's.
        known = (classes_in(self.source.resumed) if self.source.resumed else ()) or stored_classes
        self.space, own = self.survey_column(rows, target, problem, known), LabelSpace(SINGLE, known)
        if self.space.problem == SINGLE and all(own.find(name) is not None for name in self.space.names):
            self.space = own
        self.loss = "cosine" if self.space.problem == REGRESSION else "softmax"
        self.learns_label = target != columns.score
        if self.loss == "softmax" and (self.space.problem != SINGLE or len(self.space.names) < 2):
            raise UserError(f"The softmax loss wants one of several classes a row, and {target} is not that. Check it.")
        if self.loss == "cosine":
            low, high = self.space.bounds
            is_cosine = low >= -1 and high <= 1
            self.space = replace(self.space, bounds=(0, 1) if is_cosine else (min(math.floor(low), 1), math.ceil(high)))

    def _require_matches(self, rows: Source, target: str) -> None:
        """Refuse the in-batch negatives loss if the label column, named by `target`, marks some pairs as not matching.

        The loss would wrongly train on those pairs as matches, because it ignores labels. A run that resumes a
        checkpoint is not refused, and only shows a notice.
        """
        sides = as_negative_and_positive(self.survey_column(rows, target, SINGLE, ()).names)
        if sides and not self.source.resumed:
            raise UserError(
                f"In-batch negatives take every pair for a match, and in {rows.name} some have the {target} "
                f"{sides[0]!r}. Remove those rows, or learn the labels with --embedding_loss cosine or softmax."
            )
        notify(f"In-batch negatives take every pair for a match, whatever its {target}.")

    def facts(self) -> dict[str, str]:
        descriptions = {
            "softmax": f"softmax, for {self.space.describe()}",
            "cosine": "cosine, with a score of {:g} as 0 and one of {:g} as 1".format(*self.space.bounds),
            "in_batch": "in-batch negatives, from the whole step",
        }
        facts = {"loss": descriptions[self.loss]} if self.loss else {}
        if prompts := [f"{role} {prompt!r}" for role, prompt in self.recipe.prompts.items() if prompt]:
            facts["prompts"] = ", ".join(prompts)
        return facts

    def identity(self) -> object:
        texts = (self.recipe.prompts, self.recipe.pools_prompts, self.recipe.message_format)
        return super().identity(), repr(self.space), self.loss, self.learns_label, texts

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        columns = self.columns_in(fields, source, is_strict=split == "train")
        if len(columns.texts) < (1 if split == "test" else 2):
            raise UserError(f"{source} has no texts to compare. Name their columns with --text_columns.")
        label, score = columns.label, columns.score
        if split == "train":
            learnt = None if self.loss == "in_batch" else label if self.learns_label else score
            if learnt is None and self.loss != "in_batch":
                raise UserError(f"{source} lacks the labels or scores that the {self.loss} loss learns. Leave it out.")
            label, score = (learnt, None) if self.loss == "softmax" else (None, learnt)
            return replace(columns, label=label, score=score).schema(learnt, compares=True)
        # Validation and test rows are scored on whatever target they have. Numbers in a label column may be scores.
        value = by_plain_name(fields).get(label or "")
        is_number = number_of(value) is not None
        prefers_label = not score or (self.learns_label and self.loss == "cosine")
        if self.loss != "softmax" and not is_number and prefers_label:
            # Keep the label column, because only each row's own value shows whether the file stores the label as a
            # number. `encode` treats such a label as a score.
            score = None if label else score
        elif self.loss != "softmax" or (is_number and (isinstance(value, float) or self.space.find(value) is None)):
            is_score = is_number and (prefers_label or columns.is_target_named)
            label, score = None, label if is_score else score
        return replace(columns, label=label, score=score).schema(None, compares=True)

    def encode(self, example: Example) -> Row:
        assert isinstance(example, Compared)
        tokens, (first_role, later_role) = SentenceTokens(self, self.recipe), example.roles
        texts = [tokens.of(text, later_role if index else first_role) for index, text in enumerate(example.texts)]
        row = self._row([ids for ids, _ in texts], sum(cut for _, cut in texts))
        own = {"positives": example.positives, "unpooled": [*map(tokens.unpooled, example.roles)]}
        if own != _USUAL_DETAILS:
            row["record"] = json.dumps(own)
        if example.score is not None:
            row["score"] = score_of(example.score)
        if example.label is not None and self.loss == "softmax":
            row["labels"] = self.space.indices(example.label)
        elif isinstance(example.label, ClassName) and (self.loss == "cosine" or len(example.label.declared) == 2):
            row["score"] = score_of(example.label)
        if (row["labels"] or "score" in row) and example.positives > 1:
            raise BadRowError("it has a label or a score, and a list of texts to go with it. Give each pair a row")
        # A validation or test row counts even if it has no target.
        row["items"] = 1
        return row

    def review(self, rows: Rows, split: str) -> None:
        widths = {len(part.take([0])[0]["segments"]): part.source.name for part in rows.each_source}
        # Rows with one text cannot be mixed with longer rows, because every rank must run the model equally often. The
        # model runs once for a batch of single texts, and twice for any other batch.
        if 1 in widths and len(widths) > 1:
            raise UserError(
                f"{widths[1]} has one text a row, and {widths[max(widths)]} has more. Choose them with --text_columns."
            )
        if split == "train" and self.loss != "in_batch" and max(widths) > 2:
            raise UserError(
                f"The {self.loss} loss takes two texts a row, and {widths[max(widths)]} has {max(widths)}. Choose them "
                "with --text_columns."
            )
        if split == "train" and self._may_change_loss:
            self._may_change_loss = False
            self._confirm_change_of_loss(rows)

    def _confirm_change_of_loss(self, rows: Rows) -> None:
        """Require --allow_changes if resuming a checkpoint of an older toolkit release would change the loss.

        If two rows had the same positive text, older releases used each row's copy as a negative for the other row. The
        current loss does not. The two losses are equal if no rows share a text, and then the flag is not needed.
        """
        repeats_rows = any(part.passes > 1 for part in rows.each_source)
        if not (repeats_rows or Ranking([*all_row_texts(rows)]).has_copies()):
            return
        change = (
            "some training rows share a text, and the release that wrote it took a copy of a row's positive for a "
            "negative, which the loss no longer does"
        )
        if not self.settings.allow_changes:
            raise UserError(
                f"{self.source.resumed} cannot continue this run: {change}. Add --allow_changes to go on with the "
                "corrected loss."
            )
        notify(f"Going on from {self.source.resumed} with another loss: {change}.")

    def longest_target(self) -> int:
        return self.usual_length

    def show(self, row: Row) -> str:
        return "\n".join(map(self.spell, texts_of(row))) + self.show_target(row)

    def _row(self, texts: list[list[int]], tokens_cut: int = 0) -> Row:
        lengths = [len(text) for text in texts]
        tokens = [token for text in texts for token in text]
        return labelled_row(tokens, lengths, (lengths[0] if all(lengths) else 0, sum(lengths[1:])), tokens_cut)

    def probe_row(self, *lengths: int) -> Row:
        return self._row([self.probe_tokens(length, seed=length) for length in lengths])

    def probe_rows(self) -> list[Row]:
        return [self.probe_row(7, 3), self.probe_row(4, 6)]


def texts_of(row: Row) -> list[list[int]]:
    return [row["input_ids"][start:stop] for start, stop in pairwise(accumulate(row["segments"], initial=0))]


def details(row: Row) -> dict[str, Any]:
    return dict(json.loads(record)) if (record := row.get("record")) else _USUAL_DETAILS


def row_texts(row: Row) -> RowTexts:
    return RowTexts.of(texts_of(row), details(row)["positives"])


def all_row_texts(rows: Rows) -> Iterator[RowTexts]:
    for start in range(0, len(rows), _ROWS_AT_A_TIME):
        yield from map(row_texts, rows.take(range(len(rows))[start : start + _ROWS_AT_A_TIME]))


def _counted_copies_as_negatives(checkpoint: str) -> bool:
    """Whether the checkpoint was written by an older toolkit release, whose in-batch negatives loss was different.

    If two rows had the same positive text, those releases used each row's copy as a negative for the other row. Their
    checkpoints are recognised by tokenizer_config.json, which lacks the entry `stored_inputs.KEY`.
    """
    return stored_inputs.KEY not in (read_model_json(checkpoint, "tokenizer_config.json") or {})
