"""The part of a task that makes predictions and scores them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ds_toolkit.batching.collate import Collator
from ds_toolkit.batching.padded_batches import padded_batches
from ds_toolkit.data.rows import Rows
from ds_toolkit.metrics.scorer import Scorer
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Objective
from ds_toolkit.tokenize.encoder import Encoder
from ds_toolkit.utils import words
from ds_toolkit.utils.notices import notify


class BasePredictor:
    """The interface through which a task makes predictions and scores them. A subclass must implement `predict`."""

    @property
    def score_names(self) -> tuple[str, ...]:
        """The names of the metrics that `score` can return besides the loss, with the most important metric first."""
        return ()

    def predict(self, model: LoadedModel, rows: list[Any], synced_gpus: bool, beams: int | None = None) -> list[Any]:
        """Return a prediction for each row. With `synced_gpus`, all ranks must run equally many forward passes."""
        raise NotImplementedError

    def score(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        """Return metrics, by name, that compare the predictions with the rows' answers. The default has no metrics."""
        return {}

    def review(self, rows: Rows, split: str) -> None:
        """Inspect a split's final rows before any of them is scored."""

    def scorer(self, predictions: list[Any], rows: Rows) -> Scorer | None:
        """Return a function that scores any selection of these rows, for confidence intervals.

        Return None if a row's score depends on the other rows, because a resample would then be biased.
        """
        return lambda indices: self.score([predictions[index] for index in indices], rows.select(indices))

    def confusions(self, predictions: list[Any], rows: Rows) -> list[tuple[str, str, int]]:
        """Return the commonest mix-ups of labels, each as the right label, the predicted label and a count."""
        return []

    def note_confusions(self, predictions: list[Any], rows: Rows) -> None:
        if predictions and (confusions := self.confusions(predictions, rows)):
            notify(f"The commonest confusions: {words.confusions(confusions)}.")

    def present(self, prediction: Any) -> dict[str, Any]:
        """Convert one result of `predict` to the dictionary that users see, whose main key is "prediction"."""
        return {"prediction": prediction}


class ResamplingPredictor(BasePredictor):
    """A predictor whose scores all come from its `scorer`, which a subclass must implement."""

    def scorer(self, predictions: list[Any], rows: Rows) -> Scorer:
        raise NotImplementedError

    def score(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        return self.scorer(predictions, rows)(np.arange(len(rows)))


def outputs_in_batches(
    run: Callable[[list[int]], Sequence[Tensor]],
    lengths: list[int],
    model: LoadedModel,
    encoder: Encoder,
    synced_gpus: bool,
) -> list[Tensor]:
    """Run any number of sequences, such as the windows of a book, in batches of a bounded size.

    `run` takes the indices of some sequences, and returns the outputs of each. With `synced_gpus`, a rank with fewer
    batches than another repeats a sequence, so that all ranks run equally many forward passes.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    budget = encoder.settings.per_device_eval_batch_size * encoder.usual_length
    batches = [order[span] for span in padded_batches([lengths[index] for index in order], len(order), budget)]
    count = torch.tensor(len(batches), device=model.device)
    if synced_gpus:
        torch.distributed.all_reduce(count, torch.distributed.ReduceOp.MAX)
    outputs: dict[int, Tensor] = {}
    for batch in batches + [order[-1:]] * (int(count) - len(batches)):
        for index, output in zip(batch, run(batch), strict=True):
            outputs.setdefault(index, output)
    return [outputs[index] for index in range(len(lengths))]


@dataclass
class Predictor(BasePredictor):
    """Predicts with one forward pass: a row's prediction is what `objective.outputs` returns for that row."""

    collator: Collator
    objective: Objective

    def outputs(self, model: LoadedModel, rows: list[Any]) -> Any:
        return self.objective.outputs(model, model.module, self.collator(rows, model.batch_format))

    def predict(self, model: LoadedModel, rows: list[Any], synced_gpus: bool, beams: int | None = None) -> list[Any]:
        return list(self.outputs(model, rows)[: len(rows)].tolist())
