"""The speech recognition task: its batches of log-mel features, its loss, and its transcripts."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import GenerationMixin

from ds_toolkit.batching.batches import BatchFormat, ModelBatch
from ds_toolkit.batching.collate import padded, unpadded_positions
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.audio import samples_of
from ds_toolkit.data.examples import IGNORED
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.metrics import error_rates
from ds_toolkit.metrics.scorer import Scorer
from ds_toolkit.models.heads import Head
from ds_toolkit.models.load.build import base_model
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective
from ds_toolkit.tasks.parts.predictor import ResamplingPredictor
from ds_toolkit.tasks.speech.encoder import SpeechEncoder, SpeechFlags
from ds_toolkit.tasks.task import Task
from ds_toolkit.utils.notices import notify


class SpeechBatch(ModelBatch):
    """A batch of clips. Its inputs are the features (rows, mel bins, frames) and the decoder's padded tokens."""

    # (tokens,): the index of each real token in the decoder's flattened input, and the label to predict there.
    positions: Tensor
    targets: Tensor


@dataclass(frozen=True)
class SpeechCollator:
    """Decodes the rows' clips into log-mel features, and pads the decoder's tokens."""

    encoder: SpeechEncoder

    def __call__(self, rows: list[Row], form: BatchFormat) -> SpeechBatch:
        rows = rows or [self.encoder.probe_row(2)]
        # A test row's unknown language is `IGNORED`. Such a row has no loss, so any token will do.
        tokens = padded([row["input_ids"] for row in rows], self.encoder.pad_id).clamp(min=0)
        labels = [row["labels"] if row["items"] else [IGNORED] * row["target_size"] for row in rows]
        return SpeechBatch(
            inputs={"input_features": self.features(rows), "decoder_input_ids": tokens},
            positions=unpadded_positions([row["target_size"] for row in rows]),
            targets=torch.tensor([label for own in labels for label in own]),
        )

    def features(self, rows: list[Row]) -> Tensor:
        extractor = self.encoder.extractor
        # One clip at a time and in fp32, so that a row's features are the same in every batch and every precision.
        with torch.autocast("cpu", enabled=False):
            found = [
                extractor(self._samples(row), sampling_rate=extractor.sampling_rate).input_features[0] for row in rows
            ]
        return torch.from_numpy(np.stack(found))

    def _samples(self, row: Row) -> Any:
        """Return a row's audio. A made-up row gets noise, and so does a clip that is too long to be used."""
        rate, clips = self.encoder.extractor.sampling_rate, row.get("clips")
        if clips and clips[0]["seconds"] <= self.encoder.seconds:
            return samples_of(clips[0], rate)
        return np.random.default_rng(row["target_size"]).normal(0, 0.1, rate).astype(np.float32)


def _on_model(features: Tensor, model: LoadedModel) -> Tensor:
    return features.to(model.device, base_model(model.module).get_encoder().conv1.weight.dtype)


@dataclass(frozen=True)
class TranscriptLoss(Objective[SpeechBatch]):
    """The cross-entropy of a transcript's tokens, including the language, the task and the end token."""

    # Under reentrant checkpointing, a block computes no gradients unless its input needs one.
    is_reentrant: bool

    def outputs(self, model: LoadedModel, engine: nn.Module, batch: SpeechBatch) -> Any:
        inputs = model.on_device(batch["inputs"])
        features = _on_model(inputs["input_features"], model).detach().requires_grad_(self.is_reentrant)
        logits = engine(**inputs | {"input_features": features}, use_cache=False).logits
        return logits.flatten(0, 1).index_select(0, batch["positions"].to(logits.device)).float()

    def loss(self, model: LoadedModel, engine: nn.Module, batch: SpeechBatch, *, training: bool) -> Loss:
        logits, targets = self.outputs(model, engine, batch), batch["targets"].to(model.device)
        hits = (logits.detach().argmax(dim=1) == targets).sum()
        return Loss(cross_entropy(logits, targets, reduction="sum"), {"mean_token_accuracy": hits})


@dataclass
class Transcriber(ResamplingPredictor):
    """Transcribes each clip, and scores the transcripts by their word and character error rates."""

    collator: SpeechCollator

    @property
    def score_names(self) -> tuple[str, ...]:
        return () if self.collator.encoder.settings.prediction_loss_only else error_rates.NAMES

    def review(self, rows: Rows, split: str) -> None:
        encoder = self.collator.encoder
        if (
            split == "test"
            and (is_long := np.array([clips[0]["seconds"] > encoder.seconds for clips in rows.values("clips")])).any()
        ):
            notify(
                f"Leaving out {rows.counted_at(is_long)} as too long: the prediction is null. "
                f"{encoder.length_remedy()}."
            )

    def predict(self, model: LoadedModel, rows: list[Row], synced_gpus: bool, beams: int | None = None) -> list[Any]:
        encoder, base = self.collator.encoder, base_model(model.module)
        heard = base.get_encoder()(_on_model(self.collator.features(rows), model))
        starts = torch.tensor([row["input_ids"][: row["prompt_size"]] for row in rows], device=model.device)
        # Ranks that share the parameters must all run this pass, or none.
        if encoder.is_multilingual and not encoder.language:
            logits = base(encoder_outputs=heard, decoder_input_ids=starts[:, :1], use_cache=False).logits[:, 0]
            languages = torch.tensor(encoder.language_tokens(), device=model.device)
            starts = starts.where(starts != IGNORED, languages[logits[:, languages].argmax(dim=1)][:, None])
        config = copy.deepcopy(base.generation_config)
        config.max_length, config.max_new_tokens = encoder.max_target_length, None
        config.update(do_sample=False, use_cache=True, return_dict_in_generate=False, num_return_sequences=1)
        config.num_beams = beams or encoder.settings.generation_num_beams or config.num_beams
        # Whisper's own `generate` decides by itself how many passes to run, so the ranks would not stay in step.
        inputs = {
            "encoder_outputs": heard,
            "decoder_input_ids": starts,
            "attention_mask": torch.ones_like(starts[:, :1]),
        }
        tokens = GenerationMixin.generate(base, **inputs, generation_config=config, synced_gpus=synced_gpus)
        texts = (encoder.decode(own).strip() for own in tokens.tolist())
        return [
            text if row["clips"][0]["seconds"] <= encoder.seconds else None
            for row, text in zip(rows, texts, strict=True)
        ]

    def scorer(self, predictions: list[Any], rows: Rows) -> Scorer:
        return error_rates.error_scorer(predictions, rows.values("reference"))


class SpeechRecognition(Task[SpeechBatch]):
    """The task that trains a model of Whisper's family to transcribe speech, or to translate it into English."""

    name = "speech_recognition"
    flags_class = SpeechFlags
    head = Head.SPEECH
    can_be_split = False
    usual_learning_rate = 1e-5
    loss_metrics = ("mean_token_accuracy",)

    @classmethod
    def recognises(cls, source: ModelSource, settings: Settings, splits: Mapping[str, Source]) -> bool:
        return source.head is Head.SPEECH

    @classmethod
    def build(cls, source: ModelSource, settings: Settings, training: Source | None) -> Self:
        collator = SpeechCollator(SpeechEncoder(source, settings, training))
        objective = TranscriptLoss(settings.recomputes and settings.is_reentrant)
        return cls(collator.encoder, collator, objective, Transcriber(collator))
