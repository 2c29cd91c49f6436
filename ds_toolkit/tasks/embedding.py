"""Sentence embeddings, with sentence-transformers' softmax, cosine and in-batch losses."""

import json
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy

from ds_toolkit.batching.steps import Batch
from ds_toolkit.compat.patching import patched
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.class_names import ClassName
from ds_toolkit.data.examples import Example, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, number_of
from ds_toolkit.data.labels import REGRESSION, SINGLE, LabelSpace, as_no_and_yes, score_of
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.schemas.labelled import Compared
from ds_toolkit.data.survey import typical_record
from ds_toolkit.errors import UserError, require_extra
from ds_toolkit.metrics.labels import correlations
from ds_toolkit.models.heads import Head
from ds_toolkit.models.inspect.meta_model import without_cache
from ds_toolkit.models.load.build import base_model
from ds_toolkit.models.source import ModelSource
from ds_toolkit.models.stored import inputs as stored_inputs
from ds_toolkit.models.stored.files import read_model_json
from ds_toolkit.models.stored.sentence import HEAD, SentenceRecipe, classes_in
from ds_toolkit.tasks.base import NO_LIMIT, Loss, StepContext
from ds_toolkit.tasks.in_batch import CachedStep, Ranking, RowTexts
from ds_toolkit.tasks.labelled import LabelledTask, labelled_row
from ds_toolkit.tokenize.sentence_tokens import SentenceTokens, lower_case

logger = logging.getLogger(__name__)

# A row's count of positives, and the tokens of its first and of each later text that the pooling passes over. A row
# with other values has them as its `record`.
_USUAL_DETAILS = {"positives": 1, "unpooled": [0, 0]}
_ROWS_AT_A_TIME = 1000
# The rows that are each other's negatives, where no step says how many.
_EVALUATION_GROUP = 32


class Embedding(LabelledTask):
    """Trains sentence embeddings from pairs, triplets, or a query with lists of positives and negatives."""

    name = "embedding"
    head = Head.NONE
    own_flags = ("text_columns", "embedding_loss", "similarity_scale", "pooling")
    can_be_split = False
    score_names = ("spearman", "pearson", "accuracy")

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        super().__init__(source, settings)
        require_extra("sentence_transformers", "embedding")
        if source.sentence and settings.pooling:
            raise UserError("This is a sentence-transformers model, which has its own pooling. Drop --pooling.")
        is_decoder = not (source.is_encoder or source.config.is_encoder_decoder)
        recipe = source.sentence or SentenceRecipe(pooling=settings.pooling or ("lasttoken" if is_decoder else "mean"))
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
        self._may_change_loss = self.loss == "in_batch" and _counted_copies_as_negatives(source.resumed)
        if "similarity_scale" in settings.given and self.loss != "in_batch":
            raise UserError("--similarity_scale is for in-batch negatives. Drop it, or add --embedding_loss in_batch.")
        if source.tokenizer is not None and source.tokenizer.pad_token is None:
            # The library pads with the saved tokenizer.
            source.tokenizer.pad_token = source.tokenizer.eos_token
        lengths = {"max_seq_length": self.max_length} if self.max_length < NO_LIMIT else {}
        classes = tuple(map(str, self.space.names)) if self.loss == "softmax" else ()
        if recipe.classes and classes != recipe.classes:
            fate = f"replaced by one for {self.space.describe()}" if classes else f"dropped, as the loss is {self.loss}"
            logger.info(
                f"The model's softmax classifier for {LabelSpace(SINGLE, recipe.classes).describe()} is {fate}."
            )
        self.recipe = replace(recipe, classes=classes, encoder_settings=recipe.encoder_settings | lengths)
        self.source = replace(self.source, sentence=self.recipe)
        self.settings = settings.updated({"embedding_loss": self.loss})

    def _choose_loss(self, rows: Source, stored_classes: tuple[str, ...]) -> None:
        loss = self.settings.embedding_loss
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
                f"{columns.shape(None).description}. Name the columns, or use --embedding_loss in_batch."
            )
        problem = SINGLE if loss == "softmax" else REGRESSION if loss == "cosine" or target == columns.score else None
        # A classifier that knows the rows' classes keeps its own, in its order. A checkpoint's goes before the model's.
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
        """Refuse to learn pairs as matches that their label says are none. A run that has begun so goes on."""
        sides = as_no_and_yes(self.survey_column(rows, target, SINGLE, ()).names)
        if sides and not self.source.resumed:
            raise UserError(
                f"In-batch negatives take every pair for a match, and in {rows.name} some have the {target} "
                f"{sides[0]!r}. Remove those rows, or learn the labels with --embedding_loss cosine or softmax."
            )
        logger.info(f"In-batch negatives take every pair for a match, whatever its {target}.")

    def facts(self) -> dict[str, str]:
        wanted = {
            "softmax": f"softmax, for {self.space.describe()}",
            "cosine": "cosine, with a score of {:g} as 0 and one of {:g} as 1".format(*self.space.bounds),
            "in_batch": "in-batch negatives, from the whole step",
        }
        facts = {"loss": wanted[self.loss]} if self.loss else {}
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
            return replace(columns, label=label, score=score).shape(learnt, compares=True)
        # Other rows are scored on whatever they have, and numbers under the name of a label may be scores.
        value = by_plain_name(fields).get(label or "")
        is_number = number_of(value) is not None
        prefers_label = not score or (self.learns_label and self.loss == "cosine")
        if self.loss != "softmax" and not is_number and prefers_label:
            # Only a row's own label shows whether its file stores it as a number, which `encode` takes for a score.
            score = None if label else score
        elif self.loss != "softmax" or (is_number and (isinstance(value, float) or self.space.find(value) is None)):
            is_score = is_number and (prefers_label or columns.is_target_named)
            label, score = None, label if is_score else score
        return replace(columns, label=label, score=score).shape(None, compares=True)

    def encode(self, example: Example) -> Row:
        assert isinstance(example, Compared)
        tokens, (first_role, later_role) = SentenceTokens(self, self.recipe), example.roles
        texts = [tokens.of(text, later_role if at else first_role) for at, text in enumerate(example.texts)]
        row = self._row([ids for ids, _ in texts], sum(cut for _, cut in texts))
        details = {"positives": example.positives, "unpooled": [*map(tokens.unpooled, example.roles)]}
        if details != _USUAL_DETAILS:
            row["record"] = json.dumps(details)
        if example.score is not None:
            row["score"] = score_of(example.score)
        if example.label is not None and self.loss == "softmax":
            row["labels"] = self.space.indices(example.label)
        elif isinstance(example.label, ClassName) and (self.loss == "cosine" or len(example.label.declared) == 2):
            row["score"] = score_of(example.label)
        if (row["labels"] or "score" in row) and example.positives > 1:
            raise BadRowError("it has a label or a score, and a list of texts to go with it. Give each pair a row")
        # Other rows than training's may have any of the targets, or none.
        row["items"] = 1
        return row

    def review(self, rows: Rows, split: str) -> None:
        widths = {len(part.take([0])[0]["segments"]): part.source.name for part in rows.each_source}
        # Every rank must run the encoder equally often, which is once for single texts and twice for any others.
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
        """Refuse to go on in silence from a checkpoint whose loss on these rows was another."""
        repeats_rows = any(part.passes > 1 for part in rows.each_source)
        if not (repeats_rows or Ranking([*_all_row_texts(rows)]).has_copies()):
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
        logger.info(f"Going on from {self.source.resumed} with another loss: {change}.")

    def longest_target(self) -> int:
        return self.usual_length

    def show(self, row: Row) -> str:
        return "\n".join(map(self.spell, _texts_of(row))) + self.show_target(row)

    def _row(self, texts: list[list[int]], tokens_cut: int = 0) -> Row:
        lengths = [len(text) for text in texts]
        tokens = [token for text in texts for token in text]
        return labelled_row(tokens, lengths, (lengths[0] * all(lengths), sum(lengths[1:])), tokens_cut)

    def probe_row(self, *lengths: int) -> Row:
        return self._row([self.probe_tokens(length, seed=length) for length in lengths])

    def collate(self, rows: list[Row]) -> Batch:
        """Pad first texts apart from the others, since a query is far shorter than its passages."""
        fed = rows or [self.probe_row(2, 2)]
        texts, unpooled = [_texts_of(row) for row in fed], [_details(row)["unpooled"] for row in fed]
        firsts = [(row[0], skipped) for row, (skipped, _) in zip(texts, unpooled, strict=True)]
        later = [(text, skipped) for row, (_, skipped) in zip(texts, unpooled, strict=True) for text in row[1:]]
        columns = [column for column in (firsts, later) if column]
        # Where each row's texts start, once they are back in the order of the rows.
        starts = np.cumsum([0, *map(len, texts)])
        places = np.concatenate([starts[:-1], np.delete(np.arange(starts[-1]), starts[:-1])])
        return {
            "columns": [self.padded_inputs([text for text, _ in column]) for column in columns],
            "unpooled": [torch.tensor([[skipped] for _, skipped in column]) for column in columns],
            "order": torch.tensor(places.argsort().tolist()),
            "pairs": torch.tensor([starts[:-1].tolist(), (starts[:-1] + bool(later)).tolist()]),
            "rows": len(rows),
            "texts": [*map(_row_texts, rows)] if self.loss == "in_batch" else [],
            "classes": torch.tensor([(row["labels"] or [0])[0] for row in fed]),
            "scores": torch.tensor([row.get("score") or 0.0 for row in fed]),
        }

    def _outputs(self, caller: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Run both columns and the head within one call, which is what DDP and DeepSpeed expect of a micro-batch."""
        base, encode = base_model(self.model), self.model.forward

        def forward(columns: list[dict[str, Tensor]]) -> Any:
            head = getattr(base, HEAD)
            dtype = next((parameter.dtype for parameter in head.parameters()), torch.float32)
            states = [encode(**column, **without_cache(base))[0].to(dtype) for column in columns]
            masks = [column["attention_mask"] for column in columns]
            if not self.recipe.pools_prompts:
                skipped = (each.to(self.device) for each in batch["unpooled"])
                masks = [mask * (mask.cumsum(1) > count) for mask, count in zip(masks, skipped, strict=True)]
            return head(states, masks, batch["order"].to(self.device), batch["pairs"].to(self.device))

        columns = [{name: tensor.to(self.device) for name, tensor in each.items()} for each in batch["columns"]]
        with patched(self.model, "forward", forward):
            return {name: tensor.float() for name, tensor in caller(columns=columns).items()}

    def _cosine_losses(self, cosines: Tensor, scores: Tensor) -> Tensor:
        low, high = self.space.bounds
        return (cosines - (scores - low) / (high - low)).square()

    def prepare_step(self, batches: list[Batch], context: StepContext) -> list[Batch]:
        if self.loss != "in_batch":
            return batches
        step = CachedStep([batch["texts"] for batch in batches], context.world, self.settings.similarity_scale)
        step.embed_later(
            lambda number: self._outputs(self.model, batches[number])["embeddings"], context.forward_only()
        )
        return [batch | {"step": step, "number": number} for number, batch in enumerate(batches)]

    def compute_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        if "step" in batch:
            step: CachedStep = batch["step"]
            return Loss(step.loss(lambda _: self._outputs(caller, batch)["embeddings"], batch["number"]))
        outputs = self._outputs(caller, batch)
        if "logits" in outputs:
            losses = cross_entropy(outputs["logits"], batch["classes"].to(self.device), reduction="none")
        else:
            first, second = (outputs["embeddings"].index_select(0, each) for each in batch["pairs"].to(self.device))
            losses = self._cosine_losses(cosine_similarity(first, second), batch["scores"].to(self.device))
        return Loss(losses[: batch["rows"]].sum())

    def verify(self, model: Any, device: torch.device) -> None:
        super().verify(model, device)
        rows = [self.probe_row(7, 3), self.probe_row(4, 6)]

        def embeddings(rows: list[Row]) -> Tensor:
            return self._outputs(model, self.collate(rows))["embeddings"]

        self.require_rows_apart(rows, embeddings, lambda row: embeddings([row]))

    def predict(self, rows: list[Row], *, synced_gpus: bool, beams: int | None = None) -> list[Any]:
        outputs = {name: each.cpu().numpy() for name, each in self._outputs(self.model, self.collate(rows)).items()}
        # As in `encode`, the model's settings may keep only the first dimensions.
        embeddings = outputs.pop("embeddings")[:, : self.recipe.model_settings.get("truncate_dim")]
        spans = pairwise(accumulate((len(row["segments"]) for row in rows), initial=0))
        return [
            {"embeddings": embeddings[start:stop]} | {name: values[at] for name, values in outputs.items()}
            for at, (start, stop) in enumerate(spans)
        ]

    def score(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        if len(predictions[0]["embeddings"]) < 2:
            return {}
        labels, given, scores = rows.values("labels"), rows.values("score"), {}
        if labelled := [at for at, label in enumerate(labels) if label]:
            logits = torch.from_numpy(np.stack([predictions[at]["logits"] for at in labelled]))
            classes = torch.tensor([labels[at][0] for at in labelled])
            scores["loss"] = float(cross_entropy(logits, classes))
            scores["accuracy"] = float((logits.argmax(dim=1) == classes).double().mean())
        if scored := [at for at, score in enumerate(given) if score is not None]:
            pairs = torch.from_numpy(np.stack([predictions[at]["embeddings"][:2] for at in scored]))
            cosines, wanted = cosine_similarity(pairs[:, 0], pairs[:, 1]), torch.tensor([given[at] for at in scored])
            if self.loss == "cosine":
                scores["loss"] = float(self._cosine_losses(cosines, wanted).mean())
            scores |= correlations(cosines.numpy(), wanted.numpy())
        return scores if labelled or scored else self._ranking_scores(predictions, rows)

    def _ranking_scores(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        embeddings = torch.from_numpy(np.concatenate([each["embeddings"] for each in predictions]))
        # Without training, the default global batch would make the loss depend on the count of devices.
        is_chosen = self.settings.do_train or "global_batch_size" in self.settings.given
        size = (self.settings.global_batch_size or len(rows)) if is_chosen else _EVALUATION_GROUP
        whole, total = Ranking([*_all_row_texts(rows)]), 0.0
        for start, stop in pairwise([*range(0, len(rows), size), len(rows)]):
            own = embeddings[whole.starts[start] : whole.starts[stop]]
            total += float(Ranking(whole.rows[start:stop]).loss(own, slice(None), self.settings.similarity_scale))
        scores = {"loss": total / len(rows)}
        if hits := whole.hits(embeddings):
            scores["accuracy"] = sum(hits) / len(hits)
            if len(hits) < len(rows):
                scores["accuracy_rows"] = len(hits)
        return scores

    def present(self, prediction: Any) -> dict[str, Any]:
        """A text's embedding, or the first text's similarity to the others."""
        embeddings = torch.from_numpy(prediction["embeddings"])
        if len(embeddings) == 1:
            return {"prediction": embeddings[0].tolist()}
        return {"prediction": cosine_similarity(embeddings[:1], embeddings[1:]).squeeze().tolist()}


def _texts_of(row: Row) -> list[list[int]]:
    return [row["input_ids"][start:stop] for start, stop in pairwise(accumulate(row["segments"], initial=0))]


def _details(row: Row) -> dict[str, Any]:
    return dict(json.loads(record)) if (record := row.get("record")) else _USUAL_DETAILS


def _row_texts(row: Row) -> RowTexts:
    return RowTexts.of(_texts_of(row), _details(row)["positives"])


def _all_row_texts(rows: Rows) -> Iterator[RowTexts]:
    for start in range(0, len(rows), _ROWS_AT_A_TIME):
        yield from map(_row_texts, rows.take(range(len(rows))[start : start + _ROWS_AT_A_TIME]))


def _counted_copies_as_negatives(checkpoint: str | None) -> bool:
    """Whether a checkpoint is from a release with that loss. Those are the ones that stored nothing of their inputs."""
    if checkpoint is None:
        return False
    return stored_inputs.KEY not in (read_model_json(checkpoint, "tokenizer_config.json") or {})
