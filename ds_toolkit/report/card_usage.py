"""The section of a model card that loads and prompts the model with plain libraries."""

import json

from ds_toolkit.models.heads import Head, is_reward_model
from ds_toolkit.models.quantisation import RECORDED
from ds_toolkit.models.source import ModelSource
from ds_toolkit.report.card_text import code
from ds_toolkit.tokenize.prompt_format import PromptFormat

_EXPORT_FIRST = "# First: ds-toolkit export THIS_FOLDER --output_dir merged"


def usage(source: ModelSource, name: str, is_adapter: bool = False, needs_export: bool = False) -> str:
    """The section for the model in the folder or repository `name`.

    With `needs_export`, it is an adapter that `from_pretrained` cannot open as it was trained.
    """
    folder, is_adapter = _literal("merged" if needs_export else name), is_adapter and not needs_export
    lines = [_EXPORT_FIRST] if needs_export else []
    stored = PromptFormat.stored_in(source)
    if source.sentence:
        lines += ["from sentence_transformers import SentenceTransformer", "", f"model = SentenceTransformer({folder})"]
        lines += ['print(model.encode(["Your text"]))']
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
        lines.append("# transformers loads the base's generation config, which may lack this model's stop tokens.")
        lines.append(f"model.generation_config = GenerationConfig.from_pretrained({folder})")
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
        lines = ['chat = [{"role": "user", "content": "Your question"}]']
        lines += ['inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")']
    elif is_chat:
        lines = ['chat = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": "An answer"}]']
        lines += ['inputs = tokenizer.apply_chat_template(chat, return_tensors="pt")']
    else:
        text = (stored.flags.get("source_prefix") or source.stored_inputs.source_prefix or "") + "Your text"
        if stored.prompt_kind == "source" and source.head is Head.CAUSAL_LM:
            text += "\n"
        lines = [f'inputs = tokenizer({_literal(text)}, return_tensors="pt")']
    if not source.head.generates:
        labels = "" if is_reward_model(source.config) else "model.config.id2label, "
        return [*lines, f"print({labels}model(**inputs).logits[0])"]
    answer = 'output[0, inputs["input_ids"].shape[1] :]' if source.head is Head.CAUSAL_LM else "output[0]"
    lines.append("output = model.generate(**inputs, max_new_tokens=64)")
    return [*lines, f"print(tokenizer.decode({answer}, skip_special_tokens=True))"]


def _literal(text: str) -> str:
    """Text as a Python string that cannot end the card's code block."""
    return json.dumps(text, ensure_ascii=False).replace("`", "\\x60")
