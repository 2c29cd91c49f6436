"""Convert the settings files of TRL's scripts, and of recipes that build on those scripts."""

from typing import Any

from ds_toolkit.config.foreign import handbook
from ds_toolkit.config.foreign.conversion import Conversion, Dataset, is_local, typed
from ds_toolkit.config.foreign.methods import drop_idle_settings, set_method
from ds_toolkit.config.foreign_keys import TRL

_SAME = ("max_length", "packing", "dataset_text_field", "assistant_only_loss", "chat_template", "chat_template_kwargs")
# A file does not say which TRL script it is for, so the training method is inferred from these keys. Each belongs to
# only one method.
_METHODS = {
    **dict.fromkeys(("reward_funcs", "num_generations"), "grpo"),
    **dict.fromkeys(("desirable_weight", "undesirable_weight"), "kto"),
    **dict.fromkeys(("simpo_gamma", "cpo_alpha"), "simpo"),
    "teacher_model_name_or_path": "distillation",
    "center_rewards_coefficient": "reward",
}
# Several methods have these keys, and DPO is the most common of them.
_PERHAPS_DPO = ("beta", "precompute_ref_log_probs")
# The method of each `loss_type`, with None for supervised training. Any other `loss_type` belongs to DPO.
_LOSSES: dict[str, str | None] = {
    **dict.fromkeys(("nll", "chunked_nll", "dft")),
    **dict.fromkeys(("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"), "grpo"),
    **dict.fromkeys(("kto", "apo_zero_unpaired"), "kto"),
    **dict.fromkeys(("simpo", "alphapo"), "simpo"),
}
# TRL's default learning rates, which are the same with an adapter. None stands for supervised training.
_RATES = {None: 2e-5, "reward": 1e-4}
_OTHER_RATE = 1e-6
# A run here reads these columns anyway, so a file that selects them needs no flag.
_USUAL_COLUMNS = (["messages"], ["text"], ["chosen", "rejected"], ["chosen", "prompt", "rejected"])


def convert(file: Conversion) -> None:
    is_unbounded, has_mixer = "max_length" in file.needless, handbook.MIXER in file.left
    _method(file)
    file.rename(TRL | {name: name for name in _SAME})
    if not file.take("completion_only_loss", bool, True):
        file.set("completion_only_loss", train_on_inputs=True)
    if file.take("packing_strategy", default="bfd") != "bfd" and file.settings.get("packing"):
        file.set("packing_strategy", long_rows="split")
    file.ignore({"dtype", "torch_dtype"}, "bf16 and fp16 set the precision, and trained weights keep an fp32 copy")
    if file.left.get("truncation_mode") == "keep_start":
        file.take("truncation_mode")
    _adapter(file)
    _data(file)
    file.finish()
    drop_idle_settings(file)
    task = file.settings.get("task")
    if task is None:
        file.assume(assistant_only_loss=False)
    if has_mixer:
        # The alignment-handbook's scripts have the defaults of TrainingArguments.
        file.assume(learning_rate=5e-5)
    else:
        file.assume(learning_rate=_RATES.get(task, _OTHER_RATE), gradient_checkpointing=True)
    _long_rows(file, is_unbounded)


def _long_rows(file: Conversion, is_unbounded: bool) -> None:
    task = file.settings.get("task")
    # In TRL, GRPO and distillation have no default max_length.
    if not is_unbounded and task not in ("grpo", "distillation"):
        file.assume(max_length=1024)
    if "max_length" not in file.settings:
        file.differences.append(
            "Without a max_length, rows past the model's positions are left out, and plain documents are split at "
            "2,048 tokens."
        )
    elif task != "grpo" and not file.settings.get("lmbda"):
        file.assume(long_rows="drop" if task == "reward" else "cut")


def _method(file: Conversion) -> None:
    given = file.left.get("loss_type", [])
    losses = [*map(str, given if isinstance(given, list) else [given])]
    signs = {key: method for key, method in _METHODS.items() if key in file.left}
    if losses and (implied := _LOSSES.get(losses[0], "dpo")):
        signs["loss_type"] = implied
    signs |= {key: "dpo" for key in _PERHAPS_DPO if key in file.left}
    if not signs:
        return
    key, method = next(iter(signs.items()))
    if method == "grpo":
        set_method(file, key, method)
        return
    file.take("loss_type", None)
    set_method(file, key, method, losses[0] if losses else None)
    if len(losses) > 1 and "loss_type" not in file.dropped:
        file.drop("loss_type", f"only its first, {losses[0]}, is used; sft_weight adds a supervised term")
    if method == "dpo":
        file.differences.append("A file does not name its script, so it is taken for DPO's. Otherwise set its task.")
    elif method == "simpo" and not losses:
        file.differences.append("The loss is SimPO's. Without a loss_type, TRL's CPO has the sigmoid loss.")


def _adapter(file: Conversion) -> None:
    if file.take("load_in_4bit", bool):
        kind, is_nested = file.take("bnb_4bit_quant_type", str, "nf4"), file.take("use_bnb_nested_quant", bool, False)
        file.set_4_bits("load_in_4bit", kind, is_nested)
    if file.take("use_peft", bool):
        rank, alpha = file.take("lora_r", int, 16), file.take("lora_alpha", float, 32.0)
        targets = file.take("lora_target_modules", list[str]) or file.peft_targets()
        file.set_lora(rank, alpha, file.take("lora_dropout", float, 0.05), targets)
        if file.left.get("lora_task_type") == "CAUSAL_LM":
            file.take("lora_task_type")
    else:
        file.ignore([key for key in file.left if key.startswith("lora_")], "use_peft is off")


def _data(file: Conversion) -> None:
    evaluates = any(file.left.get(key, "no") != "no" for key in ("eval_strategy", "evaluation_strategy"))
    if handbook.MIXER in file.left:
        handbook.convert_mixer(file, evaluates)
        return
    # TRL puts conversations through the chat template, and no other rows.
    file.assume(apply_chat_template=False)
    mixture = file.take("dataset_mixture", None, {})
    mixture = mixture if isinstance(mixture, dict) else {"datasets": mixture}
    file.drop_rest("dataset_mixture", mixture, ("datasets", "test_split_size", "seed"))
    if "seed" in mixture:
        file.drop("dataset_mixture.seed", "the run's own seed draws the rows, so others are held out")
    key = "dataset_mixture.datasets" if mixture else "datasets"
    entries = file.entries(key, mixture.get("datasets") or file.take("datasets", None, []))
    held_out = mixture.get("test_split_size") or file.take("test_split_size")
    file.set("test_split_size", validation_split=held_out)
    if entries:
        _mixture(file, key, entries)
    elif name := file.take("dataset_name"):
        file.set("dataset_name", dataset_name=name, dataset_train_split=file.take("dataset_train_split"))
    if evaluates and "dataset_name" in file.settings and not held_out:
        file.set("dataset_test_split", dataset_test_split=file.take("dataset_test_split", default="test"))
    elif not (evaluates or held_out):
        file.ignore({"dataset_test_split", "do_eval"}, "without an eval_strategy, TRL reads no validation rows")
        file.set("eval_strategy", do_eval=False)


def _mixture(file: Conversion, key: str, entries: list[dict[str, Any]]) -> None:
    listed = [_dataset(file, f"{key}[{index}]", entry) for index, entry in enumerate(entries)]
    datasets = [dataset for dataset in listed if dataset.weight]
    is_one_source = len({(dataset.name, dataset.config) for dataset in datasets}) == 1 and not datasets[0].is_local
    if is_one_source and len({dataset.weight for dataset in datasets}) > 1:
        # The splits of one dataset become one source, which has one weight.
        datasets = list(map(file.first_rows, datasets))
        file.differences.append("A split with a weight below 1 gives its first rows, and not a random sample.")
    if datasets:
        file.set_data(key, datasets)
    if all(entry.get("columns") == ["text"] for entry in entries):
        file.assume(dataset_text_field="text")


def _dataset(file: Conversion, key: str, entry: dict[str, Any]) -> Dataset:
    read = ["id", "path", "config", "name", "split", "weight"]
    if isinstance(columns := entry.get("columns"), list) and sorted(map(str, columns)) in _USUAL_COLUMNS:
        read.append("columns")
    file.drop_rest(key, entry, read)
    name = str(entry.get("id") or entry.get("path"))
    weight = 1.0 if entry.get("weight") in (None, "") else typed("weight", entry["weight"], float)
    config = typed(f"{key}.config", entry.get("config") or entry.get("name"))
    return Dataset(name, is_local(name), config, typed(f"{key}.split", entry.get("split")), weight)
