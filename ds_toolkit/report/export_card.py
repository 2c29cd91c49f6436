"""Write the model card for `ds-toolkit export`, from the run.json or checkpoint that the model is exported from."""

from pathlib import Path
from typing import Any

from ds_toolkit.checkpoints.finished import stored_record
from ds_toolkit.checkpoints.output_folder import ADAPTER_CONFIG, card_path, signed
from ds_toolkit.checkpoints.store import Checkpoint, is_checkpoint
from ds_toolkit.config.settings import Settings
from ds_toolkit.models.source import open_model
from ds_toolkit.models.stored.files import read_model_json
from ds_toolkit.report.card_text import code, data_name, metadata, public, scores_table, table, usage
from ds_toolkit.utils.files import write_atomically

_RUN_SETTINGS = ("task", "learning_rate", "global_batch_size", "num_train_epochs", "max_length", "seed")
_ADAPTER_SETTINGS = ("peft_type", "r", "lora_alpha", "use_dora", "use_rslora", "modules_to_save")


def write_export_card(folder: Path, origin: str, title: str, trust_remote_code: bool) -> None:
    """Write a model card for the exported model in `folder`.

    `origin` is the run's folder, the checkpoint or the model that was exported.
    """
    source = open_model(Settings(model_name_or_path=str(folder), trust_remote_code=trust_remote_code))
    adapter, run = read_model_json(origin, ADAPTER_CONFIG) or {}, _run_record(origin)
    settings = run.get("settings", {})
    if adapter:
        base = adapter["base_model_name_or_path"]
        summary = f"{code(public(base))}, with an adapter merged in."
    elif base := settings.get("model_name_or_path"):
        # A relative path such as runs/sft looks like a name on the Hub. So consult the run's card, which has
        # `base_model` only if the base is really on the Hub.
        is_on_hub = f"base_model: {base}\n" in _run_card(origin)
        summary = f"A fine-tuned copy of {code(base if is_on_hub else Path(base).name)}."
        base = base if is_on_hub else None
    else:
        summary = f"Exported from {code(public(origin))}."
    if run.get("saved_step"):
        summary += f" The weights are those of step {run['saved_step']}."
    sections = [
        metadata(source, base, settings.get("dataset_name")),
        f"# {code(title)}",
        summary,
        usage(source, title),
        *_data(run),
        *_scores(run),
        *_training(settings, adapter),
    ]
    write_atomically(card_path(folder), signed("\n\n".join(sections) + "\n\n"))


def _run_card(origin: str) -> str:
    """Return the text of the model card in the training run's output folder, or an empty string if there is none.

    `origin` is that folder, or a checkpoint inside that folder.
    """
    path = card_path(Path(origin).resolve().parent if is_checkpoint(origin) else Path(origin))
    return path.read_text(encoding="utf-8") if path.exists() else ""


def _run_record(origin: str) -> dict[str, Any]:
    """Return the settings and scores of the training run that produced the folder `origin`, in the form of run.json.

    If `origin` is a checkpoint, the step and the evaluations come from the checkpoint's saved state.
    """
    if not is_checkpoint(origin):
        return stored_record(Path(origin))
    state = Checkpoint(Path(origin)).state
    # If the checkpoint was moved, its parent folder may belong to another run, so compare their settings.
    run = stored_record(Path(origin).resolve().parent)
    shared = [name for name in _RUN_SETTINGS if state["run"].get(name) is not None]
    if any(run.get("settings", {}).get(name) != state["run"][name] for name in shared):
        run = {"settings": {name: state["run"][name] for name in shared}}
    return run | {"saved_step": state["step"], "evaluations": state["progress"]["log_history"]}


def _data(run: dict[str, Any]) -> list[str]:
    rows = [
        (split, code(data_name(part["source"], run["settings"].get("dataset_name"))), f"{part['rows']:,}")
        for split, record in run.get("data", {}).items()
        for part in record.get("sources", [record])
    ]
    return ["## Data", table(("split", "source", "rows"), rows)] if rows else []


def _scores(run: dict[str, Any]) -> list[str]:
    entries = [entry for entry in run.get("evaluations", []) if entry.get("step") == run.get("saved_step")]
    scores = {
        name: value
        for entry in entries
        for name, value in entry.items()
        if name.startswith("eval_") and value is not None
    }
    return ["## Scores", "These were measured in training.", scores_table(scores)] if scores else []


def _training(settings: dict[str, Any], adapter: dict[str, Any]) -> list[str]:
    values = {name: settings[name] for name in _RUN_SETTINGS if settings.get(name) is not None}
    if (settings.get("max_steps") or 0) > 0:
        values.pop("num_train_epochs", None)
    values |= {name: adapter[name] for name in _ADAPTER_SETTINGS if adapter.get(name)}
    rows = [(code(name), code(public(value))) for name, value in values.items()]
    return ["## Training", table(("setting", "value"), rows)] if rows else []
