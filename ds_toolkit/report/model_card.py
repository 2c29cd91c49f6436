"""A run's model card. It may be published, so it names files without their folders."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from ds_toolkit.checkpoints.output_folder import LOSS_CURVE
from ds_toolkit.engines.trainer import StepTrainer
from ds_toolkit.models.build import is_adapter
from ds_toolkit.models.experts import fused_experts
from ds_toolkit.models.heads import Head
from ds_toolkit.models.quantisation import RECORDED
from ds_toolkit.report.records import data_record, saved_step
from ds_toolkit.tasks.prompt_format import PromptFormat
from ds_toolkit.utils import hardware, words
from ds_toolkit.utils.files import expanded
from ds_toolkit.utils.text import one_line

_PIPELINES = {
    Head.CAUSAL_LM: "text-generation",
    Head.CLASSIFIER: "text-classification",
    Head.NONE: "sentence-similarity",
}
_ALWAYS_SHOWN = ("learning_rate", "global_batch_size", "seed")
# The other sections have these, or they say nothing about the model.
_NEVER_SHOWN = ("model_name_or_path", "output_dir", "local_rank", "resume_from_checkpoint", "replace_run")


def model_card(trainer: StepTrainer, scores: Mapping[str, float]) -> str:
    job, settings = trainer.job, trainer.job.settings
    base = str(job.source.weights or settings.config_name)
    kind = "A LoRA adapter for" if is_adapter(trainer.network) else "A fine-tuned copy of"
    kind = kind if job.source.weights else "A model trained from random weights, with the config of"
    name = settings.hub_model_id or Path(str(settings.output_dir)).resolve().name
    versions = ", ".join(f"{library} {version}" for library, version in hardware.versions().items())
    prefix = job.source.stored_inputs.source_prefix
    sections = [
        f"---\n{_metadata(trainer, base)}\n---",
        f"# {_code(name)}",
        f"{kind} {_code(_public(base))}, for {_code(job.task.name)}. "
        f"The weights are those of step {saved_step(trainer)}.",
        f"## Use\n\n```python\n{_usage(trainer, name)}\n```",
        *_prompting(PromptFormat.stored_in(job.source), job.source.head),
        *_prompting(PromptFormat({"source_prefix": prefix} if prefix else {}), job.source.head),
        "## Data\n\n" + _table(("split", "source", "rows", "tokens", "weight"), _sources(trainer)),
        *(["## Scores\n\n" + _table(("score", "value"), _scores(scores))] if scores else []),
        f"## Training\n\n![The loss by step]({LOSS_CURVE})",
        _table(("setting", "value"), _settings(trainer)),
        f"Trained under {job.strategy.name} on {words.counted(job.world.size, 'rank')}, in {settings.precision}, "
        f"with {versions}.",
    ]
    return "\n\n".join(sections) + "\n\n"


def _metadata(trainer: StepTrainer, base: str) -> str:
    source, dataset = trainer.job.source, trainer.job.settings.dataset_name
    library = "peft" if is_adapter(trainer.network) else "sentence-transformers" if source.sentence else "transformers"
    data = ModelCardData(
        base_model=base if source.weights and not Path(base).exists() else None,
        datasets=[dataset] if dataset and not expanded(dataset).exists() else None,
        library_name=library,
        pipeline_tag=_PIPELINES.get(source.head),
        tags=["ds_toolkit", "generated_from_trainer"],
    )
    return str(data.to_yaml())


def _usage(trainer: StepTrainer, name: str) -> str:
    source, folder = trainer.job.source, json.dumps(name, ensure_ascii=False)
    if source.sentence:
        return f"from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer({folder})"
    loader, adapts = source.auto_class.__name__, is_adapter(trainer.network)
    lines = []
    if adapts and not _loads_beside_base(trainer):
        lines, folder, adapts = ["# First: ds-toolkit export THIS_FOLDER --output_dir merged"], '"merged"', False
    # An adapter is loaded with its base's generation config, which may lack the token that it stops at.
    has_own_stops = adapts and source.head.generates
    reader = "AutoProcessor" if source.processor else "AutoTokenizer"
    names = sorted([loader, *[reader] * bool(source.tokenizer), *["GenerationConfig"] * has_own_stops])
    nf4 = ""
    if adapts and source.quantisation and not source.quantisation.stored:
        names = sorted([*names, "BitsAndBytesConfig"])
        options = ", ".join(f"{key}={value!r}" for key, value in RECORDED.items())
        nf4 = f", quantization_config=BitsAndBytesConfig({options})"
    lines += [f"from transformers import {', '.join(names)}", "", f"model = {loader}.from_pretrained({folder}{nf4})"]
    lines += [f"model.generation_config = GenerationConfig.from_pretrained({folder})"] * has_own_stops
    return "\n".join(
        lines + [f"{reader.removeprefix('Auto').lower()} = {reader}.from_pretrained({folder})"] * bool(source.tokenizer)
    )


def _loads_beside_base(trainer: StepTrainer) -> bool:
    """Whether `from_pretrained` on an adapter's folder gives the model that was trained."""
    source = trainer.job.source
    if source.quantisation and source.quantisation.on_loading:
        # transformers quantises no experts, and nothing that is quantised already.
        return source.head.generates and not (source.stored_quantisation or fused_experts(trainer.job.meta_model()))
    return source.head.generates


def _prompting(stored: PromptFormat, head: Head) -> list[str]:
    ways = {
        "chat": "Put prompts through the tokenizer's chat template.",
        "source": "End each prompt with a line break.",
    }
    sentences = [ways.get(str(stored.asks), "") if head is Head.CAUSAL_LM else ""]
    for flag, what in (("system_prompt", "The system prompt"), ("source_prefix", "The prefix of every prompt")):
        sentences += [f"{what} was {_code(stored.flags[flag])}."] if flag in stored.flags else []
    return [text] if (text := " ".join(sentences).strip()) else []


def _sources(trainer: StepTrainer) -> Iterable[tuple[str, ...]]:
    for split, rows in trainer.job.splits.items():
        for part in rows.each_source:
            name, bracket, detail = part.source.name.partition(" (")
            shown = name if name == trainer.job.settings.dataset_name and not Path(name).exists() else Path(name).name
            weight = f"{part.passes:g}" if split == "train" else ""
            yield split, _code(shown + bracket + detail), f"{len(part):,}", f"{data_record(part)['tokens']:,}", weight


def _scores(scores: Mapping[str, float]) -> Iterable[tuple[str, ...]]:
    for name, value in scores.items():
        yield _code(name), f"{value:,.0f}" if name.endswith("_rows") else f"{value:.{words.digits(name)}f}"


def _settings(trainer: StepTrainer) -> Iterable[tuple[str, ...]]:
    settings = trainer.job.settings
    values = {"learning_rate": trainer.args.learning_rate} | settings.as_dict()
    for name in sorted(values.keys() & {*settings.given, *_ALWAYS_SHOWN} - {*_NEVER_SHOWN}):
        if values[name] is not None:
            yield _code(name), _code(_public(values[name]))


def _public(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_public, value))
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    is_path = re.match(r"(/|~/|\.\.?/)\S", value) or (
        "/" in value and os.path.exists(re.sub(r"(?<=\.py):\w+$", "", value))
    )
    return Path(value).name if is_path else value


def _code(text: str) -> str:
    """Text as a code span, in which Markdown and HTML mean nothing."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " * (len(fence) > 1 or not text)
    return f"{fence}{gap}{one_line(text)}{gap}{fence}"


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
