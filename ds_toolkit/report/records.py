"""Write the files that describe a run: metrics.jsonl, run.json, the loss curve and the predictions."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from ds_toolkit.checkpoints.output_folder import EVALUATIONS, METRICS
from ds_toolkit.checkpoints.store import writing
from ds_toolkit.config.trainer_flags import FORWARDED
from ds_toolkit.data.rows import Rows
from ds_toolkit.tokenize.encoder import NO_LIMIT
from ds_toolkit.train.evaluation.earlier_scores import SET_ASIDE
from ds_toolkit.train.evaluation.early_stopping import standing
from ds_toolkit.train.step.streaming import StreamSource
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.utils import hardware
from ds_toolkit.utils.files import write_atomically
from ds_toolkit.utils.text import json_line

RUN_FORMAT_VERSION = 1
# The keys of every logged step. A task's own metrics follow them.
STEP_KEYS = ("step", "loss", "grad_norm", "learning_rate", "tokens", "computed_tokens", "seconds", "epoch")

History = list[dict[str, Any]]


def training_entries(history: History) -> History:
    return [entry for entry in history if "loss" in entry]


def evaluation_entries(history: History) -> History:
    return [entry for entry in history if "eval_rows" in entry]


def saved_step(trainer: StepTrainer) -> int:
    """Return the step whose weights a finished run saves: the last step, or the best with --load_best_model_at_end."""
    state = trainer.state
    is_best = trainer.args.load_best_model_at_end and state.best_model_checkpoint
    return int(state.best_global_step if is_best and state.best_global_step else state.global_step)


def training_history(trainer: StepTrainer) -> History:
    """Return the Trainer's log history, without the last entry if that entry evaluates a reloaded best model.

    Such an entry is logged at the last step, although it scores the weights of an earlier step.
    """
    history = trainer.state.log_history
    is_repeated = saved_step(trainer) != trainer.state.global_step and evaluation_entries(history[-1:])
    return history[:-1] if is_repeated else history


@dataclass(eq=False)
class MetricsFile(TrainerCallback):
    """A Trainer callback that writes a line to metrics.jsonl for each logged step, and keeps evaluations.jsonl current.

    The first write replaces the whole file with the Trainer's log history. This matters for a resumed run, which
    repeats the steps after its checkpoint. If the run only appended, those steps would be in the file twice.
    """

    folder: Path
    is_started: bool = False

    def on_log(self, args: Any, state: TrainerState, *_: Any, **details: Any) -> None:
        is_step = "loss" in details["logs"]
        with writing(METRICS, self.folder):
            if self.is_started and is_step:
                with (self.folder / METRICS).open("a") as file:
                    file.write(_line(state.log_history[-1]))
            elif is_step or "train_runtime" in details["logs"]:
                write_atomically(self.folder / METRICS, "".join(map(_line, training_entries(state.log_history))))
                self.is_started = True

    def on_evaluate(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        with writing(EVALUATIONS, self.folder):
            lines = (
                json_line(entry | {"max_steps": state.max_steps}) for entry in evaluation_entries(state.log_history)
            )
            write_atomically(self.folder / EVALUATIONS, "".join(lines))


def _line(entry: dict[str, Any]) -> str:
    return json_line(dict.fromkeys(STEP_KEYS) | entry, ensure_ascii=True)


def run_record(trainer: StepTrainer, ranks: list[dict[str, int]]) -> dict[str, Any]:
    """Return the contents of run.json, which has a finished run's settings, hardware, data, speed and scores."""
    job, meter, fast_paths = trainer.job, trainer.meter, trainer.rank_model.fast_paths()
    arguments, best = trainer.args.to_dict(), standing(trainer.args, training_history(trainer))
    return {
        "format_version": RUN_FORMAT_VERSION,
        "strategy": job.strategy.name,
        "world_size": job.world.size,
        "layout": {
            "replicas": job.dims.data,
            "devices_per_replica": job.strategy.group_size,
            "expert_parallel": job.strategy.expert_size,
            "sequence_parallel": job.strategy.sequence_size,
            "block_devices": job.placement.devices if job.placement else None,
        },
        "micro_batch_tokens": job.token_budget(job.with_training_rows().rows),
        "precision": job.settings.precision,
        "loss_scale": (scale := trainer.runner.loss_scale) and {"scale": scale.scale, "repeats": scale.repeats},
        "settings": {name: arguments[name] for name in FORWARDED}
        | job.settings.as_dict()
        | {"task": job.task.name, "strategy": job.strategy.name, "output_dir": str(trainer.checkpointer.storage.root)}
        | {"max_length": job.task.encoder.max_length if job.task.encoder.max_length < NO_LIMIT else None},
        "deepspeed_config": job.ds_config,
        "versions": hardware.versions(),
        "hardware": hardware.describe(job.world.device),
        "data": {split: data_record(rows) for split, rows in job.splits.items()},
        "stream": stream_record(trainer),
        "fast_paths": {name: reason is None for name, reason in fast_paths.items()},
        "fast_paths_off": {name: reason for name, reason in fast_paths.items() if reason},
        "training": asdict(meter.total)
        | {"tokens_per_second": meter.steady.tokens_per_second, "graphs_compiled": meter.graphs_compiled},
        "reference_seconds": None if job.task.objective.references is None else trainer.reference.seconds,
        "evaluations": evaluation_entries(trainer.state.log_history),
        "earlier_evaluations": [entry for entry in trainer.state.log_history if f"{SET_ASIDE}eval_rows" in entry],
        "best_step": best and best.step,
        "saved_step": saved_step(trainer),
        "stopped_early": trainer.early_stopping.has_stopped,
        "goodput": trainer.goodput.report(),
        "recoveries": trainer.recoveries,
        "ranks": ranks,
    }


def stream_record(trainer: StepTrainer) -> dict[str, Any] | None:
    """Describe the files of a run with --streaming, and count the rows that it has read. Otherwise return None."""
    if not (isinstance(trainer.source, StreamSource) and trainer.job.stream):
        return None
    shards = trainer.job.stream.corpus.shards
    files = {"files": len(shards), "bytes": sum(shard.size for shard in shards), "first_file": shards[0].name}
    return files | trainer.source.totals()


def data_record(rows: Rows) -> dict[str, Any]:
    cut = rows.column("tokens_cut")
    return {
        "source": rows.source.name,
        "images": int((rows.sequences.branches[rows.sequences.images.sequences] == 0).sum()),
        "shape": rows.schema.description,
        "rows": len(rows),
        "checksum": rows.raw_digest(),
        "rows_cut": int((cut > 0).sum()),
        "rows_too_long": rows.too_long,
        "rows_skipped": rows.skipped.count,
        "tokens": int(rows.sizes().sum()),
        "tokens_cut": int(cut.sum()),
        "learnt_tokens": int(rows.learnt().sum()),
    } | ({"sources": [*map(data_record, rows.parts)]} if rows.parts else {"weight": rows.passes})


def write_predictions(path: Path, rows: Rows, predictions: Iterable[dict[str, Any]]) -> None:
    """Write a JSON Lines file in which each line has an input row's fields and the fields of the row's prediction.

    If a prediction's field has the same name as a field of the row, the prediction's field gets the prefix `new_`.
    """
    lines = []
    for record, prediction in zip(rows.records(), predictions, strict=True):
        fields = dict(record.fields)
        for name, value in prediction.items():
            while name in fields:
                name = f"new_{name}"
            fields[name] = value
        lines.append(json_line(fields))
    write_atomically(path, "".join(lines))


def draw_loss_curve(path: Path, history: History, title: str) -> None:
    # matplotlib is imported here, so that only the rank that draws loads it.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    name = "reward" if any("reward" in entry for entry in history) else "loss"
    for key, label in ((name, "training"), (f"eval_{name}", "validation")):
        points = [(entry["step"], entry[key]) for entry in history if key in entry]
        if points:
            axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 50 else "", markersize=4, label=label)
            axes.legend(frameon=False)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="step", ylabel=name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
