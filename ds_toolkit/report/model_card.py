"""Write a training run's model card. Files are named without their folders, because the card may be published."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ds_toolkit.checkpoints.output_folder import LOSS_CURVE
from ds_toolkit.models.experts import fused_experts
from ds_toolkit.models.load.build import is_adapter
from ds_toolkit.report.card_text import code, data_name, metadata, public, scores_table, table, usage
from ds_toolkit.report.records import data_record, evaluation_entries, saved_step, stream_record
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.utils import hardware, words

_ALWAYS_SHOWN = ("learning_rate", "global_batch_size", "seed")
# These settings appear in other sections, or say nothing about the model.
_NEVER_SHOWN = ("model_name_or_path", "output_dir", "local_rank", "resume_from_checkpoint", "replace_run")
_NO_NAME = "ds_toolkit_unnamed_model"


def model_card(trainer: StepTrainer, scores: Mapping[str, float]) -> str:
    """Return the card for a run's output folder."""
    settings = trainer.job.settings
    name = settings.hub_model_id or Path(str(settings.output_dir)).resolve().name
    return _card(trainer, scores, name, f"## Training\n\n![The loss by step]({LOSS_CURVE})")


def unnamed_card(trainer: StepTrainer) -> str:
    """Return the card of a model that has no folder yet. `named_card` completes it."""
    last = [entry for entry in evaluation_entries(trainer.state.log_history) if entry["step"] == saved_step(trainer)][
        -1:
    ]
    scores = {name: value for entry in last for name, value in entry.items() if name.startswith("eval_")}
    return _card(trainer, scores, _NO_NAME, "## Training")


def named_card(card: str, folder: Path) -> str:
    # The name goes into Markdown and into Python code, so it keeps only characters that are plain text in both.
    return card.replace(_NO_NAME, re.sub(r"[^\w.-]", "_", folder.resolve().name))


def _card(trainer: StepTrainer, scores: Mapping[str, float], name: str, training_heading: str) -> str:
    job, settings, has_adapter = trainer.job, trainer.job.settings, is_adapter(trainer.network)
    base = str(job.source.weights or settings.config_name)
    kind = "A LoRA adapter for" if has_adapter else "A fine-tuned copy of"
    kind = kind if job.source.weights else "A model trained from random weights, with the config of"
    versions = ", ".join(f"{library} {version}" for library, version in hardware.versions().items())
    sections = [
        metadata(job.source, job.source.weights, settings.dataset_name, has_adapter),
        f"# {code(name)}",
        f"{kind} {code(public(base))}, for {code(job.task.name)}. The weights are those of step {saved_step(trainer)}.",
        usage(job.source, name, has_adapter, needs_export=has_adapter and not _loads_beside_base(trainer)),
        "## Data\n\n" + table(("split", "source", "rows", "tokens", "weight"), _sources(trainer)),
        *(["## Scores\n\n" + scores_table(scores)] if scores else []),
        training_heading,
        table(("setting", "value"), _settings(trainer)),
        f"Trained under {job.strategy.name} on {words.counted(job.world.size, 'rank')}, in {settings.precision}, "
        f"with {versions}.",
    ]
    return "\n\n".join(sections) + "\n\n"


def _loads_beside_base(trainer: StepTrainer) -> bool:
    """Return whether the usual libraries can load the saved adapter onto its base model and get the trained model.

    If they cannot, the user has to merge the adapter with `ds-toolkit export` first.
    """
    source = trainer.job.source
    if source.vocabulary > source.model_vocabulary:
        # The tokenizer has added tokens, and transformers does not resize the base's embeddings for an adapter.
        return False
    if source.sentence:
        return not source.quantisation
    if source.quantisation and source.quantisation.on_loading:
        # transformers quantises neither fused experts nor a model that is stored quantised.
        return source.head.generates and not (source.stored_quantisation or fused_experts(trainer.job.meta_model()))
    return source.head.generates


def _sources(trainer: StepTrainer) -> Iterable[tuple[str, ...]]:
    for split, rows in trainer.job.splits.items():
        for part in rows.each_source:
            name = data_name(part.source.name, trainer.job.settings.dataset_name)
            weight = f"{part.passes:g}" if split == "train" else ""
            counts = (stream_record(trainer) if split == "train" else None) or data_record(part)
            yield split, code(name), f"{counts['rows']:,}", f"{counts['tokens']:,}", weight


def _settings(trainer: StepTrainer) -> Iterable[tuple[str, ...]]:
    settings = trainer.job.settings
    values = {"learning_rate": trainer.args.learning_rate} | settings.as_dict()
    for name in sorted(values.keys() & {*settings.given, *_ALWAYS_SHOWN} - {*_NEVER_SHOWN}):
        if values[name] is not None:
            yield code(name), code(public(values[name]))
