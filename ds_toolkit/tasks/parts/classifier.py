"""Runs a model with a classification head on a batch of token sequences, which are padded or packed."""

from typing import Any

import torch
from torch import nn

from ds_toolkit.batching.batches import BatchFormat, ModelBatch
from ds_toolkit.batching.collate import padded, padded_inputs
from ds_toolkit.models.inspect.meta_model import without_cache
from ds_toolkit.models.load.build import base_model
from ds_toolkit.ops.attention.encoder_packing import pack_rows, position_ids
from ds_toolkit.tasks.parts.loaded_model import LoadedModel

# A sequence's tokens, and their token types. The second list is empty if all types are 0.
Typed = tuple[list[int], list[int]]


def classifier_batch(sequences: list[Typed], form: BatchFormat, pad_id: int) -> ModelBatch:
    columns = {"input_ids": [tokens for tokens, _ in sequences]}
    if any(types for _, types in sequences):
        columns["token_type_ids"] = [types or [0] * len(tokens) for tokens, types in sequences]
    if form.packs:
        inputs, pack = pack_rows(columns)
        return ModelBatch(inputs=inputs, pack=pack)
    inputs = padded_inputs(columns.pop("input_ids"), pad_id)
    return ModelBatch(inputs=inputs | {name: padded(column, 0) for name, column in columns.items()})


def classifier_logits(model: LoadedModel, engine: nn.Module, batch: ModelBatch) -> Any:
    """Call the model through `engine`, and return its logits in fp32."""
    inputs = model.on_device(batch["inputs"])
    if "pack" in batch:
        inputs["position_ids"] = position_ids(model.module, inputs["input_ids"], batch["pack"])
    with model.attending(batch):
        output = engine(**inputs, **without_cache(base_model(model.module)))
    return output.logits.to(model.device, torch.float32)
