"""The part of a task that makes predictions and scores them."""

from dataclasses import dataclass
from typing import Any

from ds_toolkit.batching.collate import Collator
from ds_toolkit.data.rows import Rows
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Objective


@dataclass
class Predictor:
    """Predicts the objective's `outputs` for each row, and has no scores. A subclass may change both."""

    collator: Collator
    objective: Objective

    @property
    def score_names(self) -> tuple[str, ...]:
        """The names that `score` can return besides the loss, the most important first."""
        return ()

    def outputs(self, model: LoadedModel, rows: list[Any]) -> Any:
        return self.objective.outputs(model, model.module, self.collator(rows, model.batch_format))

    def predict(self, model: LoadedModel, rows: list[Any], synced_gpus: bool, beams: int | None = None) -> list[Any]:
        """Return a prediction for each row. With `synced_gpus`, all ranks must run equally many forward passes."""
        return list(self.outputs(model, rows)[: len(rows)].tolist())

    def score(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        """Score the predictions for the rows that have an answer."""
        return {}

    def present(self, prediction: Any) -> dict[str, Any]:
        """Return a prediction as users get it: under "prediction", and perhaps with other keys."""
        return {"prediction": prediction}

    def target_of(self, row: Any) -> Any:
        """Return a row's answer in the form of a presented prediction, or None if it has no answer."""
        return row["reference"]
