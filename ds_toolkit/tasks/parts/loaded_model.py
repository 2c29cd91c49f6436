"""Defines `LoadedModel`, which holds a rank's model and has the helpers with which a loss runs it on a batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ds_toolkit.batching.batches import BatchFormat, ModelBatch, TokenBatch
from ds_toolkit.data.examples import IGNORED
from ds_toolkit.models.heads import label_layer
from ds_toolkit.models.load.build import base_model
from ds_toolkit.ops.attention.packing import rows_of
from ds_toolkit.ops.attention.ulysses import SequenceShard
from ds_toolkit.ops.loss.head_loss import Supervision, log_probabilities
from ds_toolkit.tasks.parts.fast_paths import FastPaths
from ds_toolkit.tokenize.images import Pixels
from ds_toolkit.utils import hardware


@dataclass
class LoadedModel:
    """Holds this rank's model, its device, and the optimisations (`paths`) that are safe to use with it.

    A job starts with an empty instance, whose fields are set when the model is loaded. The `engine` argument of a
    method is the object to call: the model itself, or the DDP or DeepSpeed wrapper around the model.
    """

    module: Any = None
    device: torch.device = hardware.CPU
    paths: FastPaths = field(default_factory=FastPaths)
    # `BatchFormat` explains these two fields.
    sequence_shard: SequenceShard | None = None
    needs_image: bool = False
    # Whether the sampler may replay decoding steps as CUDA graphs at any time.
    replays_decoding: bool = False
    # For a teacher or a reference model: the context in which its forward passes must run.
    running: Callable[[], AbstractContextManager[None]] = nullcontext
    # What identifies the files from which the model was loaded, or None if they do not fully determine the model.
    files_identity: str | None = None
    # Why packed attention could not use the variable-length kernel. Forward passes add to this set.
    attention_fallbacks: set[str] = field(default_factory=set)

    @cached_property
    def second(self) -> "LoadedModel":
        """The teacher or the reference model that accompanies this model. It is empty until such a model is loaded."""
        return LoadedModel()

    @property
    def batch_format(self) -> BatchFormat:
        return BatchFormat(self.paths.packs, self.sequence_shard, self.needs_image)

    def inputs(self, batch: ModelBatch) -> dict[str, Any]:
        """Return the keyword arguments for the model's forward pass on a batch, moved to the model's device."""
        inputs = self.on_device(batch["inputs"]) | self.pixel_inputs(batch.get("pixels")) | {"use_cache": False}
        return inputs | {"decoder_input_ids": self._decoder_inputs(batch)} if "decoder_labels" in batch else inputs

    def on_device(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.to(self.device) for name, tensor in tensors.items()}

    def pixel_inputs(self, pixels: Pixels | None) -> dict[str, Tensor]:
        return pixels.on(self.device, self.module.get_input_embeddings().weight.dtype) if pixels else {}

    def _decoder_inputs(self, batch: ModelBatch) -> Tensor:
        labels = batch["decoder_labels"].to(self.device)
        if hasattr(self.module, "prepare_decoder_input_ids_from_labels"):
            shifted: Tensor = self.module.prepare_decoder_input_ids_from_labels(labels=labels)
        else:
            start = torch.full_like(labels[:, :1], self.module.config.decoder_start_token_id)
            shifted = torch.cat([start, labels[:, :-1]], dim=1)
            shifted = shifted.masked_fill(shifted == IGNORED, batch["pad_id"])
        # Each model shifts padded labels in its own way, so the decoder's inputs are packed only after the shift.
        if "unpadded" in batch:
            return shifted.flatten().index_select(0, batch["unpadded"].to(self.device))[None]
        return shifted

    def shard_of(self, batch: ModelBatch) -> SequenceShard | None:
        """Return the `SequenceShard` that describes this rank's part of the batch, or None if the batch is not split.

        A batch is split among ranks only under sequence parallelism, and only if its rows are packed into one sequence.
        """
        return self.sequence_shard if "pack" in batch else None

    def attending(self, batch: ModelBatch) -> AbstractContextManager[None]:
        """Return a context manager that passes the boundaries of the batch's packed rows to the attention layers."""
        return rows_of(self.module, batch.get("pack"), self.attention_fallbacks, self.shard_of(batch))

    def over_all_tokens(self, batch: ModelBatch, sums: Tensor) -> Tensor:
        """All-reduce `sums` over the sequence-parallel ranks, each of which has only a part of the batch's tokens.

        If the batch is not split among ranks, return `sums` unchanged.
        """
        shard = self.shard_of(batch)
        return shard.total(sums) if shard else sums

    def supervision(self, batch: TokenBatch, smoothing: float = 0.0) -> Supervision:
        """Return the batch's target tokens and their positions as a `Supervision`, on the model's device."""
        counts = batch["counts"].to(self.device) if "counts" in batch else None
        return Supervision(batch["positions"].to(self.device), batch["targets"].to(self.device), smoothing, counts)

    def log_probabilities(self, engine: nn.Module, batch: TokenBatch, targets: Supervision) -> Tensor:
        """Run the batch, and return the log-probability of each target, as (targets,)."""
        with self.attending(batch):
            logs = log_probabilities(engine, self.module, self.inputs(batch), targets, self.paths.logit_transform)
        return logs.to(self.device)

    def token_scores(self, engine: nn.Module, batch: ModelBatch) -> tuple[Tensor, Tensor]:
        """Run a decoder that has a classification head, and apply the head at every position, not only the last.

        Return the hidden states that enter the head, and the head's outputs.
        """
        base, seen = base_model(self.module), list[tuple[Tensor, Tensor]]()
        head = base.get_submodule(label_layer(base).partition(".")[0])
        with (
            self.attending(batch),
            head.register_forward_hook(lambda _head, inputs, output: seen.append((inputs[0], output))),
            self.module.register_forward_hook(lambda *_: seen[0][1], prepend=True),
        ):
            scores: Tensor = engine(**self.inputs(batch))
        return seen[0][0], scores
