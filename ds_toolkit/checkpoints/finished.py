"""Detect that a command would only repeat the run that has already finished in its output folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainingArguments

from ds_toolkit.checkpoints.output_folder import ADAPTER_CONFIG, CONFIG, EVALUATION, RUN
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.config.settings import Settings
from ds_toolkit.utils.urls import Location

_LENGTH_FLAGS = ("max_steps", "num_train_epochs")
# Besides the run's length, the flags that a resumed run may change and that affect the run's results.
_RESULT_FLAGS = (
    *("do_eval", "validation_file", "validation_split", "max_eval_samples", "prediction_loss_only"),
    *("do_predict", "test_file", "max_predict_samples"),
    *("predict_with_generate", "generation_max_length", "generation_num_beams", "generation_config", "metrics"),
    *("load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
    *("early_stopping_patience", "early_stopping_threshold"),
)


class FinishedRun(NamedTuple):
    """The scores and the saved model that a finished run left in its output folder."""

    scores: dict[str, float]
    saved_step: int
    # Relative to the output folder.
    model_files: list[Path]


def finished_run(
    folder: Location, settings: Settings, identity: dict[str, Any], checkpoint: Checkpoint
) -> FinishedRun | None:
    """Return the results of the run that has finished in `folder`, if this command would only repeat that run.

    Return None if no run has finished there, or if the settings ask for new work, such as more steps.
    """
    record = stored_record(folder)
    if not record or not any((folder / name).exists() for name in (CONFIG, ADAPTER_CONFIG)):
        return None
    # Without --allow_changes, a run that differs from the checkpoint's was already refused.
    is_another_run = settings.allow_changes and any(
        identity.get(key) != value for key, value in checkpoint.state["run"].items()
    )
    requested = {name: getattr(TrainingArguments, name) for name in _LENGTH_FLAGS} | settings.as_dict()
    compared = {*_LENGTH_FLAGS, *_RESULT_FLAGS} & requested.keys() & record["settings"].keys()
    asks_for_new_work = any(json.loads(json.dumps(requested[name])) != record["settings"][name] for name in compared)
    # Earlier releases did not record which of the folder's files may be uploaded.
    cannot_push = settings.push_to_hub and "model_files" not in record
    if is_another_run or asks_for_new_work or cannot_push:
        return None
    files = [Path(name) for name in record.get("model_files", ())]
    return FinishedRun(_read_json_object(folder / EVALUATION), record.get("saved_step", checkpoint.step), files)


def stored_record(folder: Location) -> dict[str, Any]:
    """Return the content of a folder's run.json, or {} if the file is missing or another program wrote it."""
    record = _read_json_object(folder / RUN)
    return record if {"format_version", "settings", "data"} <= record.keys() else {}


def _read_json_object(path: Location) -> dict[str, Any]:
    """Return the object in a JSON file, or {} if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
