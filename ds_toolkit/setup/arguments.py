"""Turn the settings into `TrainingArguments`, and refuse bad flags or DeepSpeed configs before any weights load."""

import copy
import tempfile
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations

from ds_toolkit.compat.deepspeed.mixed_precision import allow_deepspeed_fp16_on_cpu
from ds_toolkit.compat.deepspeed.native_ops import load_op, put_ninja_on_path, require_build_tools
from ds_toolkit.compat.startup import init_deepspeed, init_lone_group, quiet_libraries
from ds_toolkit.compat.transformers.trainer import forbid_data_parallel
from ds_toolkit.config.deepspeed import user_file
from ds_toolkit.config.deepspeed.generate import Config, fill_auto
from ds_toolkit.config.deepspeed.resolve import nvme_parent, resolve
from ds_toolkit.config.parallelism import with_split
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError, first_line, require_extra, suggestion
from ds_toolkit.train.step.lr_schedule import SchedulerFactory
from ds_toolkit.utils import hardware


def training_arguments(
    settings: Settings, strategy: Strategy, ds_config: Config | None, world: World
) -> TrainingArguments:
    """Build the `TrainingArguments` from the settings.

    This has a side effect under DeepSpeed: while the returned object exists, transformers applies the DeepSpeed config
    to every model that it loads.
    """
    if settings.optim.endswith(("8bit", "32bit")):
        require_extra("bitsandbytes", "bitsandbytes", f"--optim {settings.optim}")
    if settings.forwarded.get("optim_args") and settings.optim.startswith(("adamw", "adafactor", "paged")):
        raise UserError(f"--optim {settings.optim} takes no --optim_args. Use --adam_beta1 and its like.")
    if ds_config:
        check_deepspeed_config(ds_config, settings.deepspeed or strategy.name)
        if settings.fp16 and world.device.type == "cpu":
            allow_deepspeed_fp16_on_cpu()
    values: dict[str, Any] = {
        "log_level_replica": "error",
        # Buffers never change in these models, and a broadcast would be one more collective in every forward pass.
        "ddp_broadcast_buffers": False,
        # Finding unused parameters keeps DDP from rebuilding its buckets. With rebuilt buckets, a resumed run would sum
        # gradients in another order.
        "ddp_find_unused_parameters": settings.ddp_keeps_buckets,
        **settings.forwarded,
        **{name: getattr(settings, name) for name in ("output_dir", "optim", "seed", "logging_steps", "ddp_timeout")},
        "per_device_train_batch_size": settings.per_device_train_batch_size,
        "bf16": settings.precision == "bf16",
        "fp16": settings.precision == "fp16",
        "use_cpu": world.device.type == "cpu",
        "deepspeed": copy.deepcopy(ds_config),
        "logging_nan_inf_filter": False,
        "log_on_each_node": False,
        # The Checkpointer prunes, and only once the newer checkpoint is complete: see `checkpoints.folders`.
        "save_total_limit": None,
    }
    if settings.activation_offloading and not values.get("gradient_checkpointing"):
        values["activation_checkpointing"] = True
    # With load_best_model_at_end, `TrainingArguments` demands that saves and evaluations have matching schedules. Our
    # trainer saves a best model whenever it appears, so early stopping sets that flag after the validation.
    is_saving = bool(settings.early_stopping_patience) and values["save_strategy"] != "no"
    saves_best = is_saving and values.pop("load_best_model_at_end")
    try:
        arguments = TrainingArguments(**values)
        Trainer.get_optimizer_cls_and_kwargs(arguments)
        get_scheduler(arguments.lr_scheduler_type, _stand_in_optimizer(), 0, 1, values.get("lr_scheduler_kwargs"))
    except (ValueError, TypeError, KeyError, ImportError) as error:
        raise UserError(f"transformers refuses these flags: {' '.join(str(error).split())}") from error
    arguments.load_best_model_at_end |= saves_best
    forbid_data_parallel(arguments)
    return arguments


def require_trackers(settings: Settings) -> None:
    """Refuse a --report_to tracker that is not installed, because the Trainer would fail only after loading weights."""
    for target in set(settings.forwarded.get("report_to", ())) - {"none", "all"}:
        if target in ("tensorboard", "wandb", "mlflow"):
            require_extra(target, target, f"--report_to {target}")
        if target not in get_available_reporting_integrations():
            guess = "" if target in INTEGRATION_TO_CALLBACK else suggestion(target, INTEGRATION_TO_CALLBACK)
            raise UserError(f"--report_to {target} is not installed.{guess} Install or drop it.")


def _stand_in_optimizer() -> torch.optim.Optimizer:
    return torch.optim.AdamW([torch.zeros(1)])


def check_deepspeed_config(ds_config: Config, name: str) -> None:
    """Refuse a config that DeepSpeed cannot parse. `name` is the file or strategy that the error message names."""
    init_deepspeed()
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        DeepSpeedConfig(copy.deepcopy(ds_config))
    except Exception as error:
        reason = " ".join(str(error).partition("For further information")[0].split())
        raise UserError(f"DeepSpeed refuses {name}: {reason.rstrip('.')}. Correct or remove that key.") from error


def needed_ops(strategy: Strategy, settings: Settings) -> list[str]:
    """Return the names of the DeepSpeed C++ ops that the run must compile."""
    ops = ["async_io"] if strategy.uses_nvme else []
    if strategy.offload_optimizer != "none" and settings.optim.startswith("adamw") and settings.do_train:
        ops.append("cpu_adam")
    return ops


def compile_ops(strategy: Strategy, settings: Settings, world: World) -> None:
    put_ninja_on_path()
    for op in needed_ops(strategy, settings):
        world.on_each_machine(lambda: load_op(op))  # noqa: B023 (the lambda is called at once)


def file_scheduler(block: Config, arguments: TrainingArguments, path: str) -> SchedulerFactory:
    """Return a function that creates the learning rate scheduler which a DeepSpeed file asks for.

    `block` is the file's "scheduler" section. The trainer steps the scheduler, and the DeepSpeed engine does not.
    """
    from deepspeed.runtime import lr_schedules

    kind = str(block.get("type"))
    if kind not in lr_schedules.VALID_LR_SCHEDULES:
        raise UserError(
            f'{path}: "scheduler.type" is {kind!r}. Choose from {", ".join(lr_schedules.VALID_LR_SCHEDULES)}.'
        )

    def create(optimizer: Any, steps: int) -> Any:
        values = {
            "warmup_min_lr": 0,
            "warmup_max_lr": arguments.learning_rate,
            "warmup_num_steps": max(1, arguments.get_warmup_steps(steps)),
            "total_num_steps": steps,
        }
        return getattr(lr_schedules, kind)(optimizer, **fill_auto(block.get("params") or {}, values))

    try:
        create(_stand_in_optimizer(), 10**9)
    except (TypeError, ValueError) as error:
        raise UserError(f'{path}: DeepSpeed refuses "scheduler": {first_line(error)}. Correct it.') from error
    return create


def check_deepspeed_file(path: str, config: Config) -> Strategy:
    """Refuse a DeepSpeed file that a run on this machine would refuse, and otherwise return its strategy.

    This is `ds-toolkit config --check`. It loads no model.
    """
    quiet_libraries(is_main=True)
    settings = user_file.merge_into(Settings(deepspeed=path, do_train=True), config, path)
    strategy = with_split(user_file.strategy_of(config, path), settings)
    device = next(iter(hardware.visible_gpus()), hardware.CPU)
    hardware.require_precision(settings.precision, device)
    if strategy.uses_nvme:
        nvme_parent(config, settings)
    for op in needed_ops(strategy, settings):
        require_build_tools(op)
    with tempfile.TemporaryDirectory() as folder:
        if block := config.get("scheduler"):
            file_scheduler(block, TrainingArguments(folder, use_cpu=True), path)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        init_lone_group(device)
        check_deepspeed_config(resolve(config, settings, strategy, None, folder), path)
    return strategy
