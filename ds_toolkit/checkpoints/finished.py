"""Telling whether a command would only repeat the run that has finished in its folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainingArguments

from ds_toolkit.checkpoints.model.model_files import ADAPTER_CONFIG, CONFIG
from ds_toolkit.checkpoints.output_folder import EVALUATION, RUN
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.config.settings import Settings

_LENGTH = ("max_steps", "num_train_epochs")
# Besides the length, the flags that a resume may change and that give the run other results.
_RESULT_FLAGS = (
    *("do_eval", "validation_file", "validation_split", "max_eval_samples", "prediction_loss_only"),
    *("do_predict", "test_file", "max_predict_samples"),
    *("predict_with_generate", "generation_max_length", "generation_num_beams", "generation_config"),
    *("load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
    *("early_stopping_patience", "early_stopping_threshold"),
)


class FinishedRun(NamedTuple):
    """What a finished run has left in its folder."""

    scores: dict[str, float]
    saved_step: int
    # Relative to the folder.
    model_files: list[Path]


def finished_run(
    folder: Path, settings: Settings, identity: dict[str, Any], checkpoint: Checkpoint
) -> FinishedRun | None:
    """The folder's finished run, if resuming this checkpoint with these settings would only do that run again."""
    record = stored_record(folder)
    if not record or not any((folder / name).exists() for name in (CONFIG, ADAPTER_CONFIG)):
        return None
    # Without --allow_changes, another run has been refused by now.
    if settings.allow_changes and any(identity.get(key) != value for key, value in checkpoint.state["run"].items()):
        return None
    asked = {name: getattr(TrainingArguments, name) for name in _LENGTH} | settings.as_dict()
    compared = {*_LENGTH, *_RESULT_FLAGS} & asked.keys() & record["settings"].keys()
    if any(json.loads(json.dumps(asked[name])) != record["settings"][name] for name in compared):
        return None
    if settings.push_to_hub and "model_files" not in record:
        # Earlier releases did not record which of the folder's files may be uploaded.
        return None
    files = [Path(name) for name in record.get("model_files", ())]
    return FinishedRun(_read(folder / EVALUATION), record.get("saved_step", checkpoint.step), files)


def stored_record(folder: Path) -> dict[str, Any]:
    """A folder's run.json, unless it has none or another program wrote that."""
    record = _read(folder / RUN)
    return record if {"format_version", "settings", "data"} <= record.keys() else {}


def _read(path: Path) -> dict[str, Any]:
    """A JSON file's object, or nothing if it is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
