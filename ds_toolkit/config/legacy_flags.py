"""Translate flags of older Hugging Face example scripts, and some of TRL's flags, to this toolkit's flags."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ds_toolkit.errors import UserError
from ds_toolkit.utils.notices import notify


class Old(NamedTuple):
    """How a flag of an older Hugging Face script, or of TRL, is translated to one of this toolkit's flags."""

    # The name of today's flag, or None if no flag replaces the legacy flag.
    name: str | None
    # For a legacy switch, the value that it gives today's flag. Any other legacy flag passes its value on.
    means: Any = None
    # Values that meant "not set".
    unset: tuple[str, ...] = ()
    remark: str = ""
    is_refused: bool = False


def _needless(reason: str) -> Old:
    return Old(None, remark=reason)


_SORTED = _needless("each step's rows are always packed or sorted by length")
_ALL = ("-1",)
_TRL_NAMES = {
    "chat_template_path": "chat_template",
    "dataset_config": "dataset_config_name",
    "dataset_num_proc": "preprocessing_num_workers",
    "lora_r": "lora_rank",
}
LEGACY_FLAGS: dict[str, Old] = {
    "adafactor": Old("optim", "adafactor"),
    "adam_eps": Old("adam_epsilon"),
    "block_size": Old("max_length", unset=_ALL, remark="Short rows are not joined."),
    "eval_beams": Old("generation_num_beams"),
    "eval_data_file": Old("validation_file"),
    "evaluate_during_training": Old("eval_strategy", "steps"),
    "evaluation_strategy": Old("eval_strategy"),
    "fp16_backend": _needless("fp16 is torch's or DeepSpeed's"),
    "fp16_opt_level": _needless("fp16 is torch's or DeepSpeed's"),
    "freeze_embeds": Old("freeze_embeddings", True),
    "freeze_encoder": Old(None, remark="To train fewer weights, use --lora_rank.", is_refused=True),
    "group_by_length": _SORTED,
    "ignore_pad_token_for_loss": _needless("padding never counts in the loss"),
    "label_smoothing": Old("label_smoothing_factor"),
    "line_by_line": _needless("each line of a text file is a row"),
    "logging_dir": _needless("logs go into --output_dir"),
    "lr_scheduler": Old("lr_scheduler_type"),
    "max_seq_length": Old("max_length"),
    "max_source_length": Old("max_length"),
    "max_test_samples": Old("max_predict_samples"),
    "max_val_samples": Old("max_eval_samples"),
    "model_max_length": Old("max_length"),
    "model_parallel": Old("strategy", "mp"),
    "n_test": Old("max_predict_samples", unset=_ALL),
    "n_train": Old("max_train_samples", unset=_ALL),
    "n_val": Old("max_eval_samples", unset=_ALL),
    "no_cuda": Old("use_cpu", True),
    "num_beams": Old("generation_num_beams"),
    "overwrite_cache": _needless("rows are tokenised again whenever anything that they depend on changes"),
    "overwrite_output_dir": Old("replace_run", True),
    "pad_to_max_length": _needless("padding would change the speed, and not the result"),
    "per_gpu_eval_batch_size": Old("per_device_eval_batch_size"),
    "per_gpu_train_batch_size": Old("per_device_train_batch_size"),
    "save_safetensors": _needless("weights are always saved as safetensors"),
    "sharded_ddp": Old(None, remark="Use --strategy zero2.", is_refused=True),
    "sortish_sampler": _SORTED,
    "src_lang": Old("source_lang"),
    "summary_column": Old("target_column"),
    "test_max_target_length": Old("generation_max_length"),
    "text_column": Old("source_column"),
    "tgt_lang": Old("target_lang"),
    "train_data_file": Old("train_file"),
    "val_max_target_length": Old("generation_max_length"),
    "warmup_ratio": Old("warmup_steps", unset=("0", "0.0"), remark="Below 1, that is a share of the run."),
    **{theirs: Old(ours) for theirs, ours in _TRL_NAMES.items()},
}
_OLD_TASK = re.compile(r"summarization(_\w+)?|translation(?:_([a-zA-Z_]+)_to_([a-zA-Z_]+))?")


def translate_legacy_flags(raw: dict[str, Any], is_off: Callable[[Any], bool]) -> dict[str, Any]:
    """Rename the legacy flags in `raw` to the toolkit's current flags, and tell the user about the new names.

    `is_off` returns whether a value such as "no" means false. A legacy boolean flag with such a value is ignored.
    """
    values = {name: value for name, value in raw.items() if name not in LEGACY_FLAGS}
    origins = {name: name for name in values}
    for name, value in raw.items():
        old = LEGACY_FLAGS.get(name)
        is_switch = old is not None and (old.name is None or old.means is not None)
        if old is None or value is None or str(value) in old.unset or (is_switch and is_off(value)):
            continue
        if old.is_refused:
            raise UserError(f"--{name} is not supported. {old.remark}")
        if old.name is None:
            notify(f"--{name} is not needed: {old.remark}.")
            continue
        if name == "warmup_ratio" and not re.fullmatch(r"0?\.\d+|\d+(\.\d+)?e-\d+", str(value)):
            raise UserError(f"--warmup_ratio is {value!r}. Give a share of the run below 1, or --warmup_steps.")
        value = value if old.means is None else old.means
        earlier = values.get(old.name)
        if {name, origins.get(old.name)} == {"val_max_target_length", "test_max_target_length"}:
            value = max(str(value), str(earlier), key=lambda number: (len(number), number))
        elif earlier is not None and str(earlier) not in (str(value), *old.unset):
            raise UserError(
                f"--{origins[old.name]} and --{name} both set --{old.name}, to {earlier} and {value}. Drop one."
            )
        values[old.name], origins[old.name] = value, name
        if name not in _TRL_NAMES:
            today = old.name if old.means in (None, True) else f"{old.name} {value}"
            notify(f"--{name} is --{today} today. {old.remark}".strip())
    is_by_line = raw.get("line_by_line") is not None and not is_off(raw["line_by_line"])
    if origins.get("max_length") == "block_size" and not is_by_line and values.get("long_rows") is None:
        # The old scripts split a long text into several blocks, and truncate a row only with --line_by_line.
        values["long_rows"] = "split"
    if task := _OLD_TASK.fullmatch(str(values.get("task"))):
        languages = {"source_lang": task[2], "target_lang": task[3]} if task[2] else {}
        values = languages | values | {"task": None, "task_params": task[0]}
        notify(f"--task {task[0]} is --task_params {task[0]} today. The task itself follows from the model.")
    return values
