"""The parts that a run's model card and an export's share. A card may be published, so it names no local folder."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from ds_toolkit.checkpoints.local_paths import is_hub_name, is_local_path
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.utils import words
from ds_toolkit.utils.text import one_line

_PIPELINES = {
    Head.CAUSAL_LM: "text-generation",
    Head.CLASSIFIER: "text-classification",
    Head.NONE: "sentence-similarity",
}


def metadata(source: ModelSource, base: str | None, dataset: str | None, is_adapter: bool = False) -> str:
    """The block at the top of a card, which the hub reads."""
    data = ModelCardData(
        base_model=base if base and is_hub_name(base) else None,
        datasets=[dataset] if dataset and is_hub_name(dataset) else None,
        library_name="peft" if is_adapter else "sentence-transformers" if source.sentence else "transformers",
        pipeline_tag=_PIPELINES.get(source.head),
        tags=["ds_toolkit", "generated_from_trainer"],
    )
    return f"---\n{data.to_yaml()}\n---"


def data_name(name: str, dataset: str | None) -> str:
    """The name of a source of rows: a dataset's on the hub, or a file's without its folder."""
    if dataset and is_hub_name(dataset) and name.partition(" (")[0] == dataset:
        return name
    return Path(name).name


def scores_table(scores: Mapping[str, float]) -> str:
    rows = (
        (code(name), f"{value:,.0f}" if name.endswith("_rows") else f"{value:.{words.digits(name)}f}")
        for name, value in scores.items()
    )
    return table(("score", "value"), rows)


def public(value: Any) -> str:
    """A setting's value as text, with each local path in it reduced to its last part."""
    if isinstance(value, list):
        return " ".join(map(public, value))
    cleaned = _without_folders(value)
    return cleaned if isinstance(cleaned, str) else json.dumps(cleaned, ensure_ascii=False)


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_without_folders, value)]
    # A function is named after its file.
    if isinstance(value, str) and is_local_path(re.sub(r"(?<=\.py):\w+$", "", value)):
        return Path(value).name
    return value


def code(text: str) -> str:
    """Text as a code span, in which Markdown and HTML mean nothing."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " if len(fence) > 1 or not text else ""
    return f"{fence}{gap}{one_line(text)}{gap}{fence}"


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
