"""The files of TRL's scripts, and of recipes that build on them."""

from typing import Any, get_args

from ds_toolkit.config.foreign.conversion import Conversion, Dataset, is_local, typed
from ds_toolkit.config.foreign.methods import drop_idle_settings, set_method
from ds_toolkit.config.foreign.names import TRL
from ds_toolkit.config.groups import GrpoLoss

_SAME = ("max_length", "packing", "dataset_text_field", "assistant_only_loss", "chat_template", "chat_template_kwargs")
# A file does not name its script, but these keys are those of other methods.
_METHODS = {
    **dict.fromkeys(("reward_funcs", "num_generations"), "grpo"),
    **dict.fromkeys(("desirable_weight", "undesirable_weight"), "kto"),
    **dict.fromkeys(("simpo_gamma", "cpo_alpha"), "simpo"),
    "teacher_model_name_or_path": "distillation",
    "center_rewards_coefficient": "reward",
}
# Several methods have these, and DPO is the commonest.
_PERHAPS_DPO = ("beta", "precompute_ref_log_probs")
# By `loss_type`, the method, or None for supervised training. DPO has all the other names.
_LOSSES: dict[str, str | None] = {
    **dict.fromkeys(("nll", "chunked_nll", "dft")),
    **dict.fromkeys((*get_args(GrpoLoss), "bnpo", "cispo", "sapo", "luspo", "vespo"), "grpo"),
    **dict.fromkeys(("kto", "apo_zero_unpaired"), "kto"),
    **dict.fromkeys(("simpo", "alphapo"), "simpo"),
}


def convert(file: Conversion) -> None:
    is_unbounded = "max_length" in file.needless
    _method(file)
    file.rename(TRL | {name: name for name in _SAME})
    if not file.take("completion_only_loss", bool, True):
        file.set("completion_only_loss", train_on_inputs=True)
    if file.take("packing_strategy", default="bfd") != "bfd" and file.settings.get("packing"):
        file.set("packing_strategy", long_rows="split")
    for key in file.left.keys() & {"dtype", "torch_dtype"}:
        file.drop(key, "bf16 and fp16 set the precision, and trained weights keep an fp32 copy", is_needless=True)
    _adapter(file)
    _data(file)
    file.finish()
    drop_idle_settings(file)
    file.assume(**{} if "task" in file.settings else {"learning_rate": 2e-5, "assistant_only_loss": False})
    file.assume(gradient_checkpointing=True)
    if is_unbounded:
        file.drop("max_length", "rows are cut at the model's limit or 2,048 tokens, unless it is set")
        del file.needless["max_length"]
    else:
        file.assume(max_length=1024)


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
        for key in [key for key in file.left if key.startswith("lora_")]:
            file.drop(key, "use_peft is off", is_needless=True)


def _data(file: Conversion) -> None:
    mixture = file.take("dataset_mixture", None, {})
    mixture = mixture if isinstance(mixture, dict) else {"datasets": mixture}
    file.drop_rest("dataset_mixture", mixture, ("datasets", "test_split_size"))
    key = "dataset_mixture.datasets" if mixture else "datasets"
    entries = file.entries(key, mixture.get("datasets") or file.take("datasets", None, []))
    held_out = mixture.get("test_split_size") or file.take("test_split_size")
    file.set("test_split_size", validation_split=held_out)
    if entries:
        file.set_data(key, [_dataset(file, f"{key}[{at}]", entry) for at, entry in enumerate(entries)])
    elif name := file.take("dataset_name"):
        file.set("dataset_name", dataset_name=name, dataset_train_split=file.take("dataset_train_split"))
    evaluates = file.left.get("eval_strategy", "no") != "no"
    if evaluates and "dataset_name" in file.settings and not held_out:
        file.set("dataset_test_split", dataset_test_split=file.take("dataset_test_split", default="test"))
    elif not (evaluates or held_out):
        for idle in file.left.keys() & {"dataset_test_split", "do_eval"}:
            file.drop(idle, "without an eval_strategy, TRL reads no validation rows", is_needless=True)
        file.set("eval_strategy", do_eval=False)


def _dataset(file: Conversion, key: str, entry: dict[str, Any]) -> Dataset:
    is_plain = entry.get("columns") in (["messages"], ["text"])
    file.drop_rest(key, entry, ("id", "path", "config", "name", "split", "weight", *["columns"] * is_plain))
    name, weight = str(entry.get("id") or entry.get("path")), typed("weight", entry.get("weight") or 1, float)
    if weight < 1:
        file.differences.append(f"Each epoch takes another {weight:g} of {name}, and not always the same rows.")
    config = typed(f"{key}.config", entry.get("config") or entry.get("name"))
    return Dataset(name, is_local(name), config, typed(f"{key}.split", entry.get("split")), weight)
