"""Read the file given as --deepspeed, and derive the run's strategy and the values of some flags from the file."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

import hjson

from ds_toolkit.config.deepspeed.generate import AUTO, Config
from ds_toolkit.config.deepspeed.normalise import normalise
from ds_toolkit.config.limits import require_within_limits, too_deep, whole_number
from ds_toolkit.config.parsing import TYPE_NAMES, TYPES
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Offload, Strategy
from ds_toolkit.errors import UserError, first_line, suggestion
from ds_toolkit.utils.files import read_settings_text, require_file
from ds_toolkit.utils.notices import notify

# The size is limited because hjson's parsing time grows with the square of a line's length. Real files have a few
# thousand bytes.
_MOST_BYTES = 2**16
# The keys that mean the same as a flag.
_FLAG_OF = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "pipeline.stages": "pipeline_stages",
    "tensor_parallel.autotp_size": "tensor_parallel",
    "gradient_clipping": "max_grad_norm",
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.betas.0": "adam_beta1",
    "optimizer.params.betas.1": "adam_beta2",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
}


def read(path: str) -> Config:
    require_file(path, "--deepspeed")

    def without_repeats(pairs: list[tuple[str, Any]]) -> Config:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1 and not key.startswith(("_", "//", "#")):
                raise UserError(f'{path}: "{key}" is set twice. Keep one.')
        return dict(pairs)

    text = read_settings_text(path, _MOST_BYTES)
    try:
        # DeepSpeed also reads its files with hjson, which allows comments.
        written = hjson.loads(text, object_pairs_hook=without_repeats, parse_int=whole_number)
    except RecursionError:
        raise too_deep(path) from None
    except (ValueError, IndexError, OverflowError) as error:
        # hjson raises IndexError if a comment or a string is never closed.
        reason = "it ends inside a comment or a text" if isinstance(error, IndexError) else first_line(error)
        raise UserError(f"{path} is not valid JSON: {reason}. Correct it there.") from None
    require_within_limits(written, path)
    if not written or not isinstance(written, dict):
        raise UserError(f"{path} holds no JSON object with settings. `ds-toolkit config` writes a file to start from.")
    config, findings = normalise(written)
    if problems := [*findings.problems, *_optimizer_problems(config)]:
        raise UserError(
            f"{path}: {problems[0]}" if len(problems) == 1 else "\n  ".join([f"{path} cannot be used:", *problems])
        )
    for notice in findings.notices:
        notify(f"{path}: {notice}")
    return config


def lookup(config: Config, key: str) -> Any:
    """Return a DeepSpeed config's value at a dotted key such as "bf16.enabled", or None if the key is absent."""
    value: Any = config
    for part in key.split("."):
        value = {str(index): item for index, item in enumerate(value)} if isinstance(value, list) else value
        value = value.get(part) if isinstance(value, dict) else None
    return value


def strategy_of(config: Config, path: str) -> Strategy:
    stage = config.get("zero_optimization", {}).get("stage", 0)
    if type(stage) is not int or stage not in (0, 1, 2, 3):
        raise UserError(f'{path}: "zero_optimization.stage" is {stage!r}. Set it to 0, 1, 2 or 3.')
    optimizer, parameters = (_offload(config, path, key) for key in ("offload_optimizer", "offload_param"))
    strategy = Strategy(zero_stage=stage, offload_optimizer=optimizer, offload_parameters=parameters)
    if stage < 3 and (strategy.uses_nvme or parameters != "none"):
        raise UserError(f"{path}: stage {stage} would ignore NVMe and parameter offload. Remove them, or use stage 3.")
    if stage == 0 and strategy.offloads:
        raise UserError(f"{path}: stage 0 would ignore optimizer offload. Remove it, or use stage 2.")
    # A size of "auto" still asks for pipeline or tensor parallelism, and only leaves the number of devices open.
    if lookup(config, "pipeline.stages") not in (None, 1):
        return replace(strategy, split="pipeline")
    return strategy if lookup(config, "tensor_parallel.autotp_size") in (None, 0, 1) else replace(strategy, split="tp")


def _offload(config: Config, path: str, key: str) -> Offload:
    device: Offload = lookup(config, f"zero_optimization.{key}.device") or "none"
    if device not in get_args(Offload):
        raise UserError(f'{path}: "{key}.device" is {device!r}. Set it to "cpu", "nvme" or "none".')
    return device


def merge_into(settings: Settings, config: Config, path: str) -> Settings:
    """Copy values from a DeepSpeed file into the matching flags, and return the updated settings.

    For example, "gradient_clipping" sets --max_grad_norm. The file overrides a flag's default. If the file contradicts
    a flag that the user has set, the run is refused.
    """
    current = settings.as_dict()
    values: dict[str, Any] = {}
    conflicts = []
    for key, flag in _FLAG_OF.items():
        value = lookup(config, key)
        if value in (None, AUTO) or (value == 0 and flag == "tensor_parallel"):
            continue
        if type(value) not in ((float, int) if TYPES[flag] is float else (TYPES[flag],)):
            raise UserError(f'{path}: "{key}" is {value!r}. Set it to {TYPE_NAMES[TYPES[flag]]}, or to "auto".')
        if flag in settings.given and current[flag] != value:
            conflicts.append(f'"{key}" is {json.dumps(value)}, but --{flag} is {json.dumps(current[flag])}')
        values.setdefault(flag, value)
    for block, flag in (("optimizer", "optim"), ("scheduler", "lr_scheduler_type")):
        if config.get(block) and flag in settings.given and not str(current[flag]).startswith("adamw_torch"):
            conflicts.append(
                f'"{block}.type" is {json.dumps(config[block].get("type"))}, but --{flag} is {current[flag]}'
            )
    if conflicts:
        raise UserError(
            "\n  ".join([f"{path} and the flags disagree:", *conflicts]) + '\nDrop the flag, or set the key to "auto".'
        )
    # A micro-batch size from the file counts as given, so that the planner does not change it.
    given = settings.given | (values.keys() & {"per_device_train_batch_size"})
    return replace(settings, given=given).updated(values)


def _optimizer_problems(config: Config) -> Iterator[str]:
    """Yield a message for each mistake in the "optimizer" block of a DeepSpeed file.

    Only plain AdamW is accepted, because DeepSpeed does not build the optimizer. The block's values are copied to flags
    such as --learning_rate, and the Trainer builds the same optimizer from those flags under every strategy.
    """
    if not config.get("optimizer"):
        return
    kind, options = str(config["optimizer"].get("type")), config["optimizer"].get("params") or {}
    if kind.lower() not in ("adam", "adamw"):
        yield (
            f'Its "optimizer" is {kind}, and only Adam and AdamW blocks are read. Remove the block, and choose with '
            "--optim; optimizers that look at whole tensors, such as LAMB, would train another model on shards."
        )
        return
    if (betas := options.get("betas", AUTO)) != AUTO and not (isinstance(betas, list) and len(betas) == 2):
        yield '"optimizer.params.betas" is not a pair. Write two numbers, such as [0.9, 0.999], or "auto".'
    # DeepSpeed's "Adam" is AdamW too, unless adam_w_mode is false. Without weight decay, the two are the same.
    usual = {"adam_w_mode": True, "bias_correction": True, "amsgrad": False}
    free = {"lr", "betas", "eps", "weight_decay", "torch_adam"}
    if not options.get("weight_decay"):
        free.add("adam_w_mode")
    for key in (key for key in options if key not in free):
        if key not in usual:
            yield f'Adam has no "optimizer.params.{key}".{suggestion(key, {*free, *usual}) or " Remove it."}'
        elif options[key] != usual[key]:
            yield f'With "optimizer.params.{key}" it is not plain AdamW, which every strategy trains with. Remove it.'
