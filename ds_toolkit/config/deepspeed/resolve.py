"""Build the final config for the DeepSpeed engine, in which no value is "auto"."""

from os.path import isdir
from pathlib import Path

from ds_toolkit.config.deepspeed.generate import AUTO, Config, Sizing, fill_auto
from ds_toolkit.config.deepspeed.user_file import lookup
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.errors import UserError
from ds_toolkit.utils.files import expanded

# The keys that DeepSpeed does not get, because their values have become flags. DeepSpeed derives its batch size itself,
# and ignores pipeline.stages.
_TAKEN_OVER = ("optimizer", "scheduler", "train_batch_size", "pipeline", "tensor_parallel")


def resolve(config: Config, settings: Settings, strategy: Strategy, sizing: Sizing | None, swap_folder: str) -> Config:
    """Return the final config for the DeepSpeed engine, by filling in every "auto" of `config` for this run.

    The "optimizer" and "scheduler" blocks are left out, because the Trainer builds the optimizer and the scheduler in
    the same way for every strategy.
    """
    resolved = {key: value for key, value in config.items() if key not in _TAKEN_OVER}
    zero = fill_auto(config["zero_optimization"], sizing.values() if sizing else {})
    for key in ("offload_optimizer", "offload_param"):
        if not zero.get(key):
            zero.pop(key, None)
        elif zero[key].get("device") == "nvme":
            zero[key]["nvme_path"] = swap_folder
    zero["stage"] = strategy.zero_stage
    if strategy.has_stages:
        # Do not reduce gradients during the backward pass, because they must stay unsharded until the gradients of tied
        # weights have been summed over the stages.
        zero["overlap_comm"] = False
    if settings.precision != "fp32":
        # Gradients are summed in fp32: see `compat.deepspeed.mixed_precision`. A user's DeepSpeed file may still choose
        # a 16-bit dtype for communication.
        resolved.setdefault("communication_data_type", "fp32")
        if strategy.shards_parameters:
            resolved["data_types"] = (config.get("data_types") or {}) | {"grad_accum_dtype": "fp32"}
    if strategy.shards_tensors:
        resolved["tensor_parallel"] = {"autotp_size": strategy.group_size}
    # DeepSpeed's throughput timer, which nothing here reads, waits for the GPU before every micro-batch.
    resolved.setdefault("timers", {"throughput": {"enabled": False}})
    resolved |= {
        # A size that is still "auto" gets DeepSpeed's default.
        "zero_optimization": _without_auto(zero),
        "bf16": (config.get("bf16") or {}) | {"enabled": settings.precision == "bf16"},
        "fp16": (config.get("fp16") or {}) | {"enabled": settings.precision == "fp16"},
        "gradient_clipping": settings.forwarded.get("max_grad_norm", 1.0),
        # The number of micro-batches varies, so DeepSpeed is told where each step ends instead of counting.
        "train_micro_batch_size_per_gpu": settings.per_device_train_batch_size,
        "gradient_accumulation_steps": 1,
        # If this is true, accelerate replaces any offloaded optimizer with DeepSpeed's CPU Adam.
        "zero_force_ds_cpu_optimizer": settings.optim.startswith("adamw"),
    }
    for key, value in resolved.items():
        if value == AUTO or (isinstance(value, dict) and _without_auto(value) != value):
            raise UserError(f'{settings.deepspeed}: "auto" has no meaning in "{key}". Give a value, or remove the key.')
    return resolved


def nvme_parent(config: Config, settings: Settings) -> Path:
    """Return the folder under which a run creates its temporary folder for NVMe offloading."""
    in_file = (lookup(config, f"zero_optimization.offload_{key}.nvme_path") for key in ("optimizer", "param"))
    named = next((expanded(path) for path in (settings.nvme_path, *in_file) if path not in (None, AUTO)), None)
    if named and not (isdir(named) or (isdir(named.absolute().parent) and len(named.absolute().parts) > 2)):
        # Refuse, because the disk is probably not mounted, and creating the folder would put the swap files on the
        # system disk.
        raise UserError(f"There is no folder {named} to offload to. Mount that disk, or name another with --nvme_path.")
    return named or Path(str(settings.output_dir))


def _without_auto(config: Config) -> Config:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value != AUTO
    }
