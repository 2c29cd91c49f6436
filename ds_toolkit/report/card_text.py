"""Write the sections that a run's model card and an exported model's card have in common.

The sections name no local folder, because a model card may be published.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from ds_toolkit.checkpoints.local_paths import is_hub_name, is_local_path
from ds_toolkit.models.heads import Head, is_reranker, is_reward_model
from ds_toolkit.models.quantisation import RECORDED
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tokenize.prompt_format import PromptFormat
from ds_toolkit.utils import words
from ds_toolkit.utils.text import one_line

_EXPORT_FIRST = "# First: ds-toolkit export THIS_FOLDER --output_dir merged"
_PIPELINES = {
    Head.CAUSAL_LM: "text-generation",
    Head.CLASSIFIER: "text-classification",
    Head.TOKEN_CLASSIFIER: "token-classification",
    Head.SPEECH: "automatic-speech-recognition",
    Head.NONE: "sentence-similarity",
}
# The arguments of the pipeline that a card shows for a model with one of these heads, and those of its call.
_PIPELINE_CALLS = {
    Head.TOKEN_CLASSIFIER: (', aggregation_strategy="first"', '"Your text"'),
    Head.SPEECH: ("", '"clip.wav"'),
}


def metadata(source: ModelSource, base: str | None, dataset: str | None, is_adapter: bool = False) -> str:
    """Return the YAML block at the top of a model card, which the Hugging Face Hub reads."""
    data = ModelCardData(
        base_model=base if base and is_hub_name(base) else None,
        datasets=[dataset] if dataset and is_hub_name(dataset) else None,
        library_name="peft" if is_adapter else "sentence-transformers" if source.sentence else "transformers",
        pipeline_tag="text-ranking" if is_reranker(source.config) else _PIPELINES.get(source.head),
        tags=["ds_toolkit", "generated_from_trainer"],
    )
    return f"---\n{data.to_yaml()}\n---"


def usage(source: ModelSource, name: str, is_adapter: bool = False, needs_export: bool = False) -> str:
    """Return a model card's "Use" section, which has code that loads and prompts the model without this toolkit.

    `name` is the model's folder or repository. Set `needs_export` if the model is an adapter that `from_pretrained`
    would not load correctly. The code then starts with the command that merges the adapter into its base model.
    """
    folder, is_adapter = _literal("merged" if needs_export else name), is_adapter and not needs_export
    lines = [_EXPORT_FIRST] if needs_export else []
    stored = PromptFormat.stored_in(source)
    if source.sentence:
        lines += [
            "from sentence_transformers import SentenceTransformer",
            "",
            f"model = SentenceTransformer({folder})",
            'print(model.encode(["Your text"]))',
        ]
    elif source.head in _PIPELINE_CALLS:
        options, example = _PIPELINE_CALLS[source.head]
        lines += [
            "from transformers import pipeline",
            "",
            f'model = pipeline("{_PIPELINES[source.head]}", model={folder}{options})',
            f"print(model({example}))",
        ]
    elif is_reranker(source.config):
        lines += [
            "from sentence_transformers import CrossEncoder",
            "",
            f"model = CrossEncoder({folder})",
            'print(model.rank("Your query", ["One text", "Another text"]))',
        ]
    else:
        lines += _loading(source, folder, is_adapter)
        if source.tokenizer is not None:
            lines += ["", *_prompting(source, stored)]
    sections = ["## Use", "```python\n" + "\n".join(lines) + "\n```"]
    if "system_prompt" in stored.flags:
        sections.append(f"The system prompt was {code(stored.flags['system_prompt'])}.")
    if source.sentence and (prompts := source.sentence.model_settings.get("prompts")):
        named = ", ".join(f"{code(key)} is {code(text)}" for key, text in prompts.items() if text)
        sections += [f"Of the prompts for `encode`'s `prompt_name`, {named}."] if named else []
    return "\n\n".join(sections)


def _loading(source: ModelSource, folder: str, is_adapter: bool) -> list[str]:
    loader = source.auto_class.__name__
    imports, options = [loader], ""
    if is_adapter and source.quantisation and not source.quantisation.stored:
        imports.append("BitsAndBytesConfig")
        nf4 = ", ".join(f"{key}={value!r}" for key, value in RECORDED.items())
        options = f", quantization_config=BitsAndBytesConfig({nf4})"
    lines = [f"model = {loader}.from_pretrained({folder}{options})"]
    if is_adapter and source.head.generates:
        imports.append("GenerationConfig")
        lines += [
            "# transformers loads the base's generation config, which may lack this model's stop tokens.",
            f"model.generation_config = GenerationConfig.from_pretrained({folder})",
        ]
    if source.tokenizer is not None:
        imports.append("AutoTokenizer")
        lines.append(f"tokenizer = AutoTokenizer.from_pretrained({folder})")
    if source.processor or source.keeps_tower:
        imports.append("AutoProcessor")
        lines.append(f"processor = AutoProcessor.from_pretrained({folder})")
    return [f"from transformers import {', '.join(sorted(imports))}", "", *lines]


def _prompting(source: ModelSource, stored: PromptFormat) -> list[str]:
    has_template = bool(getattr(source.tokenizer, "chat_template", None))
    is_chat = stored.prompt_kind == "chat" if stored.prompt_kind else has_template and source.head is Head.CAUSAL_LM
    if is_chat and source.head.generates:
        lines = [
            'chat = [{"role": "user", "content": "Your question"}]',
            'inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")',
        ]
    elif is_chat:
        lines = [
            'chat = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": "An answer"}]',
            'inputs = tokenizer.apply_chat_template(chat, return_tensors="pt")',
        ]
    else:
        text = (stored.flags.get("source_prefix") or source.stored_inputs.source_prefix or "") + "Your text"
        if stored.prompt_kind == "source" and source.head is Head.CAUSAL_LM:
            text += "\n"
        lines = [f'inputs = tokenizer({_literal(text)}, return_tensors="pt")']
    if not source.head.generates:
        labels = "" if is_reward_model(source.config) else "model.config.id2label, "
        return [*lines, f"print({labels}model(**inputs).logits[0])"]
    answer = 'output[0, inputs["input_ids"].shape[1] :]' if source.head is Head.CAUSAL_LM else "output[0]"
    return [
        *lines,
        "output = model.generate(**inputs, max_new_tokens=64)",
        f"print(tokenizer.decode({answer}, skip_special_tokens=True))",
    ]


def _literal(text: str) -> str:
    """Return text as a Python string literal. Backticks are escaped, so that they cannot end a Markdown code block."""
    return json.dumps(text, ensure_ascii=False).replace("`", "\\x60")


def data_name(name: str, dataset: str | None) -> str:
    """Return the name under which a model card lists training data.

    A Hub dataset keeps its full name, and a local file is named without its folder.
    """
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
    """Format a setting's value for a model card.

    A local path is cut to its last component, because the card may be published.
    """
    if isinstance(value, list):
        return " ".join(map(public, value))
    cleaned = _without_folders(value)
    return cleaned if isinstance(cleaned, str) else json.dumps(cleaned, ensure_ascii=False)


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_without_folders, value)]
    # A value such as FILE.py:FUNCTION also starts with a path.
    if isinstance(value, str) and is_local_path(re.sub(r"(?<=\.py):\w+$", "", value)):
        return Path(value).name
    return value


def code(text: str) -> str:
    """Return text as a Markdown code span, so that any Markdown or HTML in it is shown literally."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " if len(fence) > 1 or not text else ""
    return f"{fence}{gap}{one_line(text)}{gap}{fence}"


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
