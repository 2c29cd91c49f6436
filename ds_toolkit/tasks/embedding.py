"""Sentence embeddings, with sentence-transformers' softmax, cosine and in-batch losses."""

import logging
import math
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import Example, Labelled, Shape
from ds_toolkit.data.fields import Fields, by_plain_name, number_of
from ds_toolkit.data.labelled import labelled_columns
from ds_toolkit.data.labels import REGRESSION, SINGLE, LabelSpace, score_of
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.steps import Batch
from ds_toolkit.data.survey import typical_record
from ds_toolkit.errors import UserError, require_extra
from ds_toolkit.models.build import base_model
from ds_toolkit.models.heads import Head
from ds_toolkit.models.meta_model import without_cache
from ds_toolkit.models.sentence import HEAD, SentenceRecipe
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.base import Loss, StepContext
from ds_toolkit.tasks.in_batch import CachedStep, ranking_loss
from ds_toolkit.tasks.label_metrics import correlations
from ds_toolkit.tasks.labelled import LabelledTask, labelled_row

logger = logging.getLogger(__name__)


class Embedding(LabelledTask):
    """Trains sentence embeddings from pairs or triplets."""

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
        self.prefix = settings.source_prefix or recipe.prompt
        self.lowers_case = bool(recipe.encoder_settings.get("do_lower_case"))
        # Texts in a training row, which an idle rank's stand-in must have too.
        self.width = 2
        self.loss: str | None = "softmax" if recipe.classes else None
        self.space = LabelSpace(SINGLE, recipe.classes)
        self.learns_label = False
        if training is not None:
            self._choose_loss(training)
        if "similarity_scale" in settings.given and self.loss != "in_batch":
            raise UserError("--similarity_scale is for in-batch negatives. Drop it, or add --embedding_loss in_batch.")
        if source.tokenizer is not None and source.tokenizer.pad_token is None:
            # The library pads with the saved tokenizer.
            source.tokenizer.pad_token = source.tokenizer.eos_token
        lengths = {"max_seq_length": self.max_length}
        classes = self.space.names if self.loss == "softmax" else ()
        recipe = replace(recipe, classes=classes, encoder_settings=recipe.encoder_settings | lengths)
        self.source = replace(self.source, sentence=recipe)
        self.settings = settings.updated({"embedding_loss": self.loss})

    def _choose_loss(self, rows: Source) -> None:
        loss = self.settings.embedding_loss
        columns = labelled_columns(typical_record(rows).fields, self.settings, rows.name)
        self.width = len(columns.texts)
        target = self.choose_target(columns, rows.name, prefers_score=loss != "softmax")
        if self.width < 2:
            raise UserError(
                f"Embeddings are learnt from pairs or triplets, and {rows.name} has one text a row. Name more with "
                "--text_columns, or use --task classification."
            )
        if loss == "in_batch" or (loss is None and target is None):
            self.loss = "in_batch"
            if target:
                logger.info(f"In-batch negatives take every pair for a match, whatever its {target}.")
            if self.width == 2 and self.settings.global_batch_size == 1:
                raise UserError("In a step of one pair there are no negatives. Raise --global_batch_size.")
            return
        if target is None or self.width > 2:
            raise UserError(
                f"The softmax and cosine losses take two texts with a label or a score, and {rows.name} has "
                f"{columns.shape(None).description}. Name the columns, or use --embedding_loss in_batch."
            )
        problem = SINGLE if loss == "softmax" else REGRESSION if loss == "cosine" or target == columns.score else None
        self.space = self.survey_column(rows, target, problem)
        self.loss = "cosine" if self.space.problem == REGRESSION else "softmax"
        self.learns_label = target != columns.score
        if self.loss == "softmax" and (self.space.problem != SINGLE or len(self.space.names) < 2):
            raise UserError(f"The softmax loss wants one of several classes a row, and {target} is not that. Check it.")
        if self.loss == "cosine":
            low, high = self.space.bounds
            is_cosine = low >= -1 and high <= 1
            self.space = replace(self.space, bounds=(0, 1) if is_cosine else (min(math.floor(low), 1), math.ceil(high)))

    def facts(self) -> dict[str, str]:
        wanted = {
            "softmax": f"softmax, for {self.space.describe()}",
            "cosine": "cosine, with a score of {:g} as 0 and one of {:g} as 1".format(*self.space.bounds),
            "in_batch": "in-batch negatives, from the whole step",
        }
        return {"loss": wanted[self.loss]} if self.loss else {}

    def identity(self) -> object:
        return super().identity(), repr(self.space), self.loss, self.learns_label, self.prefix, self.lowers_case

    def recognise(self, fields: Fields, source: str, split: str) -> Shape:
        columns = labelled_columns(fields, self.settings, source, is_strict=split == "train")
        if len(columns.texts) < (1 if split == "test" else 2):
            raise UserError(f"{source} has no texts to compare. Name their columns with --text_columns.")
        label, score = columns.label, columns.score
        if split == "train":
            learnt = None if self.loss == "in_batch" else label if self.learns_label else score
            if learnt is None and self.loss != "in_batch":
                raise UserError(f"{source} lacks the labels or scores that the {self.loss} loss learns. Leave it out.")
            label, score = (learnt, None) if self.loss == "softmax" else (None, learnt)
            return replace(columns, label=label, score=score).shape(learnt)
        # Other rows are scored on whatever they have, and numbers under the name of a label may be scores.
        value = by_plain_name(fields).get(label or "")
        is_number = number_of(value) is not None
        if self.loss != "softmax" or (is_number and (isinstance(value, float) or self.space.find(value) is None)):
            is_score = is_number and (not score or (self.learns_label and self.loss == "cosine"))
            label, score = None, label if is_score else score
        return replace(columns, label=label, score=score).shape(None)

    def encode(self, example: Example) -> Row:
        assert isinstance(example, Labelled)
        # The library strips each text.
        texts = ((self.prefix + text).strip() for text in example.texts)
        encodings = [self.tokenise(self.max_length, text=text.lower() if self.lowers_case else text) for text in texts]
        row = self._row([encoding["input_ids"] for encoding, _ in encodings], sum(cut for _, cut in encodings))
        if example.score is not None:
            row["score"] = score_of(example.score)
        if example.label is not None:
            row["labels"] = self.space.indices(example.label)
        # Other rows than training's may have any of the targets, or none.
        row["items"] = 1
        return row

    def review(self, rows: Rows, split: str) -> None:
        widths = {len(part.take([0])[0]["segments"]): part.source.name for part in rows.each_source}
        if len(widths) > 1:
            found = " and ".join(f"{name} has {width}" for width, name in widths.items())
            raise UserError(f"Every row needs equally many texts, and {found}. Choose them with --text_columns.")

    def longest_target(self) -> int:
        return self.max_length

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
        fed = rows or [self.probe_row(*[2] * self.width)]
        texts = [_texts_of(row) for row in fed]
        columns = ([row[0] for row in texts], [text for row in texts for text in row[1:]])
        return {
            "columns": [self.padded_inputs(column) for column in columns if column],
            "rows": len(rows),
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
            return head(states, [column["attention_mask"] for column in columns])

        columns = [{name: tensor.to(self.device) for name, tensor in each.items()} for each in batch["columns"]]
        with patch.object(self.model, "forward", forward):
            return {name: tensor.float() for name, tensor in caller(columns=columns).items()}

    def _losses(self, outputs: dict[str, Tensor], classes: Tensor, scores: Tensor) -> Tensor:
        if "logits" in outputs:
            return cross_entropy(outputs["logits"], classes, reduction="none")
        low, high = self.space.bounds
        return (_cosines(outputs["embeddings"])[:, -1] - (scores - low) / (high - low)).square()

    def prepare_step(self, batches: list[Batch], context: StepContext) -> list[Batch]:
        if self.loss != "in_batch":
            return batches
        step = CachedStep([batch["rows"] for batch in batches], context.world, self.settings.similarity_scale)
        step.embed_later(
            lambda number: self._outputs(self.model, batches[number])["embeddings"], context.forward_only()
        )
        return [batch | {"step": step, "number": number} for number, batch in enumerate(batches)]

    def compute_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        if "step" in batch:
            step: CachedStep = batch["step"]
            return Loss(step.loss(lambda _: self._outputs(caller, batch)["embeddings"], batch["number"]))
        targets = (batch[name].to(self.device) for name in ("classes", "scores"))
        return Loss(self._losses(self._outputs(caller, batch), *targets)[: batch["rows"]].sum())

    def verify(self, model: Any, device: torch.device) -> None:
        super().verify(model, device)
        rows = [self.probe_row(7, 3), self.probe_row(4, 6)]

        def embeddings(rows: list[Row]) -> Tensor:
            return self._outputs(model, self.collate(rows))["embeddings"]

        self.require_rows_apart(rows, embeddings, lambda row: embeddings([row]))

    def predict(self, rows: list[Row], *, synced_gpus: bool, beams: int | None = None) -> list[Any]:
        outputs = {name: each.cpu().numpy() for name, each in self._outputs(self.model, self.collate(rows)).items()}
        return [{name: values[at] for name, values in outputs.items()} for at in range(len(rows))]

    def score(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        outputs = {name: torch.from_numpy(np.stack([each[name] for each in predictions])) for name in predictions[0]}
        embeddings, labels, given = outputs["embeddings"], rows.values("labels"), rows.values("score")
        if embeddings.shape[1] < 2:
            return {}
        cosines, scores = _cosines(embeddings)[:, 1:], {}
        classes, wanted = torch.tensor([(each or [0])[0] for each in labels]), torch.tensor([x or 0.0 for x in given])
        is_labelled, is_scored = torch.tensor([*map(bool, labels)]), torch.tensor([x is not None for x in given])
        if is_labelled.any() and "logits" in outputs:
            scores["loss"] = float(self._losses(outputs, classes, wanted)[is_labelled].mean())
            scores["accuracy"] = float((outputs["logits"].argmax(dim=1) == classes)[is_labelled].double().mean())
        if is_scored.any():
            if self.loss == "cosine":
                scores["loss"] = float(self._losses(outputs, classes, wanted)[is_scored].mean())
            scores |= correlations(cosines[is_scored, 0].numpy(), wanted[is_scored].numpy())
        elif not is_labelled.any():
            groups = embeddings.split(self.settings.global_batch_size or len(embeddings))
            total = sum(float(ranking_loss(group, slice(None), self.settings.similarity_scale)) for group in groups)
            scores["loss"] = total / len(embeddings)
            if cosines.shape[1] > 1:
                scores["accuracy"] = float((cosines.argmax(dim=1) == 0).double().mean())
        return scores

    def present(self, prediction: Any) -> dict[str, Any]:
        """A text's embedding, or the first text's similarity to the others."""
        embeddings = torch.from_numpy(prediction["embeddings"])
        if len(embeddings) == 1:
            return {"prediction": embeddings[0].tolist()}
        return {"prediction": _cosines(embeddings[None])[0, 1:].squeeze().tolist()}


def _texts_of(row: Row) -> list[list[int]]:
    return [row["input_ids"][start:stop] for start, stop in pairwise(accumulate(row["segments"], initial=0))]


def _cosines(embeddings: Tensor) -> Tensor:
    """The cosine of each row's first text with each of its texts."""
    return cosine_similarity(embeddings[:, :1], embeddings, dim=-1)
