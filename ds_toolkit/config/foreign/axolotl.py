"""Convert an Axolotl settings file to this toolkit's flags."""

from typing import Any

from ds_toolkit.config.foreign.conversion import Conversion, Dataset, is_local, typed
from ds_toolkit.config.foreign.methods import drop_idle_settings, set_method
from ds_toolkit.config.foreign_keys import AXOLOTL, NEEDLESS, UNSUPPORTED

_SAME = ("train_on_inputs", "early_stopping_patience", "chat_template_kwargs")
_CHATS = ("chat_template", "sharegpt")
# A dataset's `type` with one of these parts, such as chatml.intel, writes its rows as the turns of a chat.
_AS_TURNS = {*_CHATS, "chatml", "llama3", "zephyr"}


def convert(file: Conversion) -> None:
    file.rename(AXOLOTL | {name: name for name in _SAME})
    excess = file.take("excess_length_strategy")
    file.set("excess_length_strategy", long_rows="cut" if excess == "truncate" else "drop")
    if excess == "raise":
        file.drop("excess_length_strategy", "long rows are left out and counted, and do not stop the run")
    if method := file.take("rl"):
        set_method(file, "rl", method)
    elif file.take("reward_model", bool):
        set_method(file, "reward_model", "reward")
    _adapter(file)
    _data(file)
    _tokens(file)
    _kernels_and_trackers(file)
    _schedule(file)
    has_warmup = file.left.keys() & {"warmup_steps", "warmup_ratio"}
    file.finish()
    drop_idle_settings(file)
    file.assume(max_length=512, num_train_epochs=1, per_device_train_batch_size=1, lr_scheduler_type="cosine")
    if not has_warmup:
        file.assume(warmup_steps=0.03)


def _adapter(file: Conversion) -> None:
    kind = file.take("adapter", default="").lower()
    if file.take("load_in_4bit", bool):
        file.set_4_bits("load_in_4bit", "nf4", is_nested=True)
    if kind and "lora_model_dir" in file.left:
        file.continue_adapter("lora_model_dir")
    elif kind in ("lora", "qlora"):
        targets = file.take("lora_target_modules", list[str])
        if file.take("lora_target_linear", bool):
            if others := [name for name in targets or () if name in ("embed_tokens", "lm_head")]:
                file.differences.append(
                    f"LoRA is on every linear layer of the blocks, and not on {' or '.join(others)}."
                )
            targets = None
        else:
            targets = targets or file.peft_targets()
        rank, alpha = file.take("lora_r", int, 8), file.take("lora_alpha", float, 8.0)
        file.set_lora(rank, alpha, file.take("lora_dropout", float, 0.0), targets)
    elif kind:
        file.drop("adapter", f"there is no {kind} here, so the whole model would be trained")
    file.ignore(
        [key for key in file.left if key in ("lora_r", "lora_alpha", "lora_dropout") or key.startswith("lora_t")],
        "no new adapter is made",
    )


def _data(file: Conversion) -> None:
    kinds = set[str]()
    for key, split in (("pretraining_dataset", "train"), ("datasets", "train"), ("test_datasets", "validation")):
        listed = file.take(key, None, [])
        entries = file.entries(key, [{"path": listed}] if isinstance(listed, str) else listed)
        datasets = [
            dataset
            for index, entry in enumerate(entries)
            for dataset in _datasets(file, f"{key}[{index}]", entry, split, len(entries) == 1)
        ]
        if datasets:
            file.set_data(key, datasets, split)
        usual = "completion" if key == "pretraining_dataset" else "tokenised"
        kinds |= {entry["type"] if isinstance(entry.get("type"), str) else usual for entry in entries}
        if split == "train" and kinds & {"completion", "pretrain"}:
            file.set("datasets", long_rows="split")
    has_only_chats = all(_AS_TURNS.intersection(kind.split(".")) for kind in kinds)
    file.set("datasets", apply_chat_template=has_only_chats)
    if formats := sorted(kinds - {"completion", "pretrain", "tokenised", *_CHATS}):
        advice = "" if has_only_chats else " To put them through the chat template, set apply_chat_template to true."
        file.differences.append(
            f"Rows are recognised by their columns, and get none of the wording of Axolotl's {' and '.join(formats)} "
            f"prompts.{advice}"
        )
    template = file.take("chat_template", default="tokenizer_default")
    if not template.startswith(("tokenizer_default", "jinja")):
        file.differences.append(
            f"Chats go through the tokenizer's template, or a plain one if it has none, and not Axolotl's {template}. "
            "Give another as chat_template."
        )


def _datasets(file: Conversion, key: str, entry: dict[str, Any], split: str, is_alone: bool) -> list[Dataset]:
    read = ["path", "name", "split", "data_files", "ds_type"]
    if not isinstance(entry.get("type"), dict):
        read.append("type")
    for theirs, ours in (
        ("field_messages", "source_column"),
        ("field", "dataset_text_field"),
        ("text_column", "dataset_text_field"),
    ):
        if not (column := entry.get(theirs)):
            continue
        is_usual = column in ("messages", "conversations", "text")
        if split != "train":
            file.check_validation_column(f"{key}.{theirs}", ours, column, is_usual)
        elif is_alone or is_usual:
            file.set(f"{key}.{theirs}", **{ours: column if is_alone else None})
        else:
            continue
        read.append(theirs)
    if entry.get("message_property_mappings") in (
        {"role": "from", "content": "value"},
        {"role": "role", "content": "content"},
    ):
        read.append("message_property_mappings")
    if entry.get("roles_to_train") == ["assistant"]:
        read.append("roles_to_train")
    path, files = str(entry.get("path")), entry.get("data_files")
    if files and path not in ("json", "csv", "parquet", "text") and not entry.get("ds_type"):
        read.remove("data_files")
        files = None
    file.drop_rest(key, entry, read)
    if files:
        return [Dataset(name, is_local=True) for name in typed(f"{key}.data_files", files, list[str])]
    config, split = (typed(f"{key}.{part}", entry.get(part)) for part in ("name", "split"))
    return [Dataset(path, is_local(path), config, split)]


def _tokens(file: Conversion) -> None:
    for name in file.take("special_tokens", dict, {}):
        reason = NEEDLESS.get(name) or UNSUPPORTED.get(name, "the tokenizer keeps its own")
        file.drop(f"special_tokens.{name}", reason, is_needless=name in NEEDLESS)


def _kernels_and_trackers(file: Conversion) -> None:
    if file.left.get("bf16") == "auto":
        file.drop("bf16", "that is the default", is_needless=True)
    if file.left.get("gradient_checkpointing") in ("offload", "offload_disk", "unsloth"):
        file.left |= {"gradient_checkpointing": True, "activation_offloading": True}
    if isinstance(file.left.get("activation_offloading"), str):
        file.left["activation_offloading"] = True
        file.differences.append("Activations are offloaded to the host's memory, in one way.")
    kernels = ("liger_rope", "liger_rms_norm", "liger_glu_activation", "liger_swiglu", "liger_layer_norm")
    # Use a list and not `any`, which would stop early, so that every one of these keys is marked as carried over.
    if [key for key in kernels if file.take(key, bool)]:
        file.set("liger", use_liger_kernel=True)
    for plugin in file.take("plugins", list[str], []):
        if not any(name in plugin for name in ("LigerPlugin", "CutCrossEntropyPlugin")):
            file.drop(f"plugins.{plugin}", "there is no such plugin here")
    trackers = [name for name in ("wandb", "mlflow", "tensorboard") if file.take(f"use_{name}", bool)]
    if "wandb_project" in file.left and "wandb" not in trackers:
        trackers.append("wandb")
    file.set("trackers", report_to=trackers or None, push_to_hub="hub_model_id" in file.left or None)
    if file.take("auto_resume_from_checkpoints", bool):
        file.set("auto_resume_from_checkpoints", resume_from_checkpoint="latest")


def _schedule(file: Conversion) -> None:
    epochs = file.settings.get("num_train_epochs", 1)
    is_validated = file.settings.keys() & {"validation_file", "dataset_test_split"} or file.settings.get(
        "validation_split"
    )
    for kind in ("eval", "save"):
        key = f"{kind}s_per_epoch"
        if kind == "eval" and not is_validated:
            file.ignore({key, "eval_steps", "eval_strategy"}, "there are no validation rows")
        elif (count := file.take(key, int, 1)) > 1 and count * epochs > 1:
            file.set(key, **{f"{kind}_strategy": "steps", f"{kind}_steps": 1 / (count * epochs)})
        else:
            file.set(key, **{f"{kind}_strategy": "steps" if f"{kind}_steps" in file.left else "epoch"})
