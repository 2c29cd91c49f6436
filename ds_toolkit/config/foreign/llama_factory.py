"""Convert a LLaMA-Factory settings file to this toolkit's flags."""

import os
from typing import Any

from ds_toolkit.config.foreign.conversion import Conversion, Dataset, typed
from ds_toolkit.config.foreign.methods import drop_idle_settings, set_method
from ds_toolkit.config.foreign_keys import LLAMA_FACTORY
from ds_toolkit.config.settings_file import read_mapping
from ds_toolkit.errors import UserError

KEYS = {"stage", "finetuning_type", "cutoff_len", "template", "dataset"}
# The column names in dataset_info.json that a run here recognises without a flag.
_USUAL_COLUMNS = {
    *("instruction", "input", "output", "history", "system", "conversations", "messages", "tools", "text"),
    *("chosen", "rejected", "label", "kto_tag", "images", "image"),
}


def convert(file: Conversion) -> None:
    stage = file.take("stage", default="sft").lower()
    file.rename(LLAMA_FACTORY)
    if stage not in ("sft", "pt"):
        loss = file.take("pref_loss") if stage == "dpo" else None
        set_method(file, "stage", "reward" if stage == "rm" else stage, loss, "pref_loss")
        if file.settings["task"] == "orpo":
            file.differences.append("ORPO's supervised term covers the prompt too, as in TRL.")
    if file.take("packing", bool, stage == "pt"):
        file.set("packing", packing=True)
    file.assume(long_rows="split" if stage == "pt" and file.settings.get("packing") else "cut")
    _template(file, stage)
    if "enable_thinking" in file.left:
        file.set("enable_thinking", chat_template_kwargs={"enable_thinking": file.take("enable_thinking", bool)})
    if tokens := _names(file, "add_tokens") + _names(file, "add_special_tokens"):
        file.set("add_tokens", add_tokens=tokens)
    _method(file)
    _data(file, stage)
    recomputes = not file.take("disable_gradient_checkpointing", bool)
    file.finish()
    drop_idle_settings(file)
    file.assume(max_length=2048, learning_rate=5e-5, gradient_checkpointing=recomputes)
    if stage != "pt":
        file.differences.append("A long row is cut at its end. LLaMA-Factory shortens both its prompt and its answer.")


def _template(file: Conversion, stage: str) -> None:
    """Convert LLaMA-Factory's `template` key, which names a prompt template, to --apply_chat_template.

    A missing key needs no flag, because both tools then use the tokenizer's chat template.
    """
    template = file.take("template")
    if stage == "pt":
        file.set("template", apply_chat_template=False)
    elif template == "empty":
        file.set("template", apply_chat_template=False)
        file.differences.append(
            "A line break separates an instruction from its answer, which gets an end token, and conversations go "
            "through a chat template. LLaMA-Factory's empty template adds nothing."
        )
    elif template is not None:
        file.set("template", apply_chat_template=True)
        file.differences.append(
            f"Prompts go through the tokenizer's chat template, and not LLaMA-Factory's {template}."
        )


def _names(file: Conversion, key: str) -> list[str]:
    return [name.strip() for names in file.take(key, list[str], []) for name in names.split(",")]


def _method(file: Conversion) -> None:
    method = file.take("finetuning_type", default="lora").lower()
    if str(file.left.get("quantization_bit")) == "4" and file.left.get("quantization_method", "bnb") in (
        "bnb",
        "bitsandbytes",
    ):
        file.take("quantization_bit", None)
        file.take("quantization_method")
        file.set_4_bits(
            "quantization_bit", file.take("quantization_type", str, "nf4"), file.take("double_quantization", bool, True)
        )
    if "adapter_name_or_path" in file.left:
        file.drop("model_name_or_path", "the adapter names its base", is_needless=True)
        file.continue_adapter("adapter_name_or_path")
    elif method == "lora":
        rank, targets = file.take("lora_rank", int, 8), _names(file, "lora_target")
        alpha, dropout = file.take("lora_alpha", float, 2.0 * rank), file.take("lora_dropout", float, 0.0)
        if "additional_target" in file.left:
            file.set("additional_target", lora_modules_to_save=_names(file, "additional_target"))
        file.set_lora(rank, alpha, dropout, None if targets in ([], ["all"]) else targets)
    elif method != "full":
        file.drop("finetuning_type", f"there is no {method} here, so the whole model would be trained")
    file.ignore([key for key in file.left if key.startswith("lora_")], "no new adapter is made")


def _data(file: Conversion, stage: str) -> None:
    folder = file.take("dataset_dir", default="data")
    index = os.path.join(folder, "dataset_info.json")
    known = read_mapping(index) if os.path.exists(index) else {}
    for key, split in (("dataset", "train"), ("eval_dataset", "validation")):
        names, datasets = _names(file, key), []
        for name in names:
            entry: Any = known.get(name.replace("-", "_"))
            if not isinstance(entry, dict):
                file.differences.append(f"{index} is missing or lacks {name}, so it is taken for a file in {folder}.")
                entry = {"file_name": name}
            datasets.append(_dataset(file, name, entry, folder))
            _columns(file, name, entry, stage, split, is_alone=len(names) == 1)
        if datasets:
            file.set_data(key, datasets, split)


def _dataset(file: Conversion, name: str, entry: dict[str, Any], folder: str) -> Dataset:
    read = ("hf_hub_url", "ms_hub_url", "om_hub_url", "file_name", "subset", "split", "columns", "formatting", "tags")
    file.drop_rest(name, entry, (*read, "ranking"))
    if "hf_hub_url" in entry:
        config, split = (typed(f"{name}.{part} in dataset_info.json", entry.get(part)) for part in ("subset", "split"))
        return Dataset(str(entry["hf_hub_url"]), False, config, split)
    if "file_name" not in entry:
        raise UserError(f"dataset_info.json gives {name} neither a file_name nor an hf_hub_url. Add one.")
    return Dataset(os.path.join(folder, str(entry["file_name"])), is_local=True)


def _columns(file: Conversion, name: str, entry: dict[str, Any], stage: str, split: str, is_alone: bool) -> None:
    flags = {
        "prompt": "dataset_text_field" if stage == "pt" else "source_column",
        "response": "target_column",
        "messages": "source_column",
    }
    if not isinstance(named := entry.get("columns") or {}, dict):
        raise UserError(f"The columns of {name} in dataset_info.json are not a mapping. Map each role to its column.")
    columns = {role: typed(f"{name}.columns.{role}", column) for role, column in named.items() if column}
    are_usual = {*columns.values()} <= _USUAL_COLUMNS
    for role, column in columns.items():
        key, is_usual = f"{name}.columns.{role}", str(column) in _USUAL_COLUMNS
        if split != "train" and role in flags:
            file.check_validation_column(key, flags[role], column, is_usual)
        elif is_alone and role in flags and not are_usual:
            file.set(key, **{flags[role]: column})
        elif not is_usual:
            file.drop(key, f"{column} is read only if it is recognised; check with --dry_run")
