"""Fill in the flags that the user left unset, as far as that is possible without importing torch.

A run's settings are resolved once, in the five stages below. Afterwards the run's `Job` holds the settings, and other
code only reads them. Each stage is listed with the inputs from which it derives its values.

1. `complete`: the flags alone.
2. `choose_strategy`: the number of ranks and the DeepSpeed file.
3. `setup.resolve_settings.resolve_inputs`: the device, the checkpoint, the model and the data files. If the rows have
   images, `setup.images.with_image_defaults` follows.
4. `for_task`: the chosen task. Building the task then adds the defaults that depend on the model.
5. `setup.resolve_settings.with_packed_batch`: the tokenised rows.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, get_type_hints

from ds_toolkit.config import exclusions
from ds_toolkit.config.deepspeed import user_file
from ds_toolkit.config.deepspeed.generate import Config, generate
from ds_toolkit.config.facts import flags_of
from ds_toolkit.config.parallelism import with_group_size, with_split
from ds_toolkit.config.parsing import convert
from ds_toolkit.config.scores import is_lower_better
from ds_toolkit.config.settings import FLAGS, Settings, listed
from ds_toolkit.config.strategy import PRESETS, Strategy, preset, require_known_optimizer, require_nvme
from ds_toolkit.config.task_flags import TASK_SPECIFIC, TaskFlags
from ds_toolkit.errors import UserError
from ds_toolkit.utils.files import existing_paths
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.urls import refuse_credentials

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
SAMPLE = Path(__file__).parents[1] / "data" / "sample"
_DATA_FLAGS = ("train_file", "validation_file", "test_file", "data_dir")
# An adapter starts at zero and has few weights, so it needs a higher learning rate than a whole model. TRL's manual
# advises 2e-4 for supervised training, and ten times the whole model's rate for DPO, GRPO and reward models.
_SUPERVISED_RATE, _SUPERVISED_ADAPTER_RATE, _ADAPTER_FACTOR = 5e-5, 2e-4, 10


def complete(settings: Settings, trains: bool) -> Settings:
    """Fill in the defaults for the model, the data and --do_train, and refuse flags that would do nothing.

    `trains` says whether the command is able to train. It is false for `evaluate`, `generate` and `chat`.
    """
    for flag in _DATA_FLAGS:
        names = listed(getattr(settings, flag))
        for name in names:
            refuse_credentials(name, f"--{flag}")
            # Looking for a URL's files downloads them, and only rank 0's machine needs those of a stream.
            if not (settings.streaming and flag == "train_file"):
                existing_paths(name, f"--{flag}")
        if twice := [name for index, name in enumerate(names) if Path(name) in map(Path, names[:index])]:
            raise UserError(f"--{flag} names {twice[0]} twice. Name it once; --train_weights repeats a source.")
    if not trains and (settings.do_train or settings.train_file or settings.resume_from_checkpoint):
        raise UserError("`evaluate` does not train. Give the rows as --validation_file, or use `train`.")
    may_train = trains and settings.do_train is not False
    values: dict[str, Any] = {"do_train": may_train and (settings.do_train or settings.has_training_rows)}
    described = []
    if not settings.model_name:
        if not may_train or settings.given & {"model_name_or_path", "config_name"}:
            raise UserError("Name the model with --model_name_or_path.")
        values["model_name_or_path"] = DEFAULT_MODEL
        described.append(f"the model {DEFAULT_MODEL} (choose with --model_name_or_path)")
    if may_train and not any(map(settings.value, ("dataset_name", *_DATA_FLAGS))):
        values |= _sample_run(settings)
        described.append("a short run on a small model-written sample (choose with --train_file)")
    if described:
        notify(f"Using the defaults: {', and '.join(described)}.")
    settings = settings.updated(values)
    metric = str(settings.value("metric_for_best_model"))
    # The Trainer knows this only of a loss.
    if is_lower_better(metric) and not metric.endswith("loss"):
        settings = settings.with_defaults({"greater_is_better": False})
    _note_surprises(settings)
    exclusions.refuse_idle_flags(settings)
    if 0 in (settings.value("max_steps"), settings.value("num_train_epochs")):
        raise UserError("The run would have no steps. Give a positive --max_steps or --num_train_epochs.")
    if settings.streaming and not settings.step_limit:
        raise UserError(
            "--streaming does not count the rows, so the learning rate's schedule needs --max_steps. Add it."
        )
    return with_early_stopping(settings)


def _sample_run(settings: Settings) -> dict[str, Any]:
    """Return the flags of a short training run on the package's example data, for a user who names no data."""
    sets_batch = settings.given & {"per_device_train_batch_size", "gradient_accumulation_steps"}
    usual = {
        "validation_file": None if settings.validation_split else str(SAMPLE / "validation.jsonl"),
        "num_train_epochs": 2.0,
        "learning_rate": 3e-4,
        "logging_steps": 1,
        "save_strategy": "no",
        "max_completion_length" if settings.samples_rows else "generation_max_length": 32,
        "sample_prompt": "What is a compiler?",
        "eval_on_start": settings.do_eval is not False,
        "global_batch_size": settings.global_batch_size if sets_batch else 8,
    }
    unset = {name: value for name, value in usual.items() if name not in settings.given}
    return unset | {"do_train": True, "train_file": str(SAMPLE / "train.jsonl")}


def _note_surprises(settings: Settings) -> None:
    """Tell the user about flags whose effect may not be the expected one."""
    if settings.config_name and settings.lora_rank:
        notify("The random base weights are not saved, so this adapter serves for timing only.")
    if settings.kernel_flag and not settings.do_train:
        notify(f"{settings.kernel_flag} applies to training steps, and this run has none.")
    if settings.use_peft and "lora_target_modules" not in settings.given:
        notify("LoRA goes on every linear layer. For PEFT's usual two, add --lora_target_modules q_proj v_proj.")
    elif settings.use_peft is False:
        notify("--use_peft is off, so the whole model is trained, whatever the LoRA flags say.")


def with_early_stopping(settings: Settings) -> Settings:
    """Fill in what early stopping needs: evaluations, a metric, and checkpoints to restore the best model from."""
    if not settings.early_stopping_patience:
        return settings
    flags = settings.forwarded
    usual = {"eval_strategy": "steps" if "eval_steps" in flags else "epoch", "metric_for_best_model": "loss"}
    if (strategy := flags.get("eval_strategy", usual["eval_strategy"])) == "no":
        exclusions.refuse_conflicts(
            {feature: feature.name for feature in (exclusions.EARLY_STOPPING, exclusions.NO_EVALUATION)}
        )
    saving = {"save_strategy": "steps" if "save_steps" in flags else strategy}
    return settings.with_defaults(usual | saving | {"load_best_model_at_end": flags.get("save_strategy") != "no"})


def choose_strategy(settings: Settings, ranks: int, gpus_per_rank: int = 0) -> tuple[Settings, Strategy, Config]:
    """Choose the parallelism strategy from the flags, the number of ranks and any DeepSpeed file.

    Return the updated settings, the strategy and the strategy's DeepSpeed config, which may still contain "auto"
    values.

    In the updated settings, the global batch size is filled in, and so are the flags that the DeepSpeed file sets. If
    the user chose no strategy, the returned strategy may be only a default that the planner is free to replace. In that
    case `settings.strategy` is "auto".
    """
    require_known_optimizer(settings.optim)
    if settings.expert_parallel and not settings.do_train:
        notify("--expert_parallel applies to training. To spread the model here, use zero3 or mp.")
        settings = replace(settings, expert_parallel=None)
    for flag, divided in (("expert_parallel", "the experts"), ("sequence_parallel", "each micro-batch")):
        if ranks % (size := getattr(settings, flag) or 1):
            raise UserError(
                f"--{flag} divides {divided} among {size} ranks, and the job has {ranks}. Start {size} ranks, or a "
                f"multiple: --devices {size}."
            )
    name = None if settings.strategy == "auto" else settings.strategy
    if settings.deepspeed is not None:
        settings, strategy, config = _from_deepspeed_file(settings, settings.deepspeed, name)
    else:
        strategy = with_split(preset(name or ("ddp" if ranks > 1 else "single")), settings)
        config = generate(strategy)
        if name is None and not strategy.is_split and settings.do_train:
            # The planner may replace this default strategy. The global batch size is still derived from the default.
            name = "auto"
    if strategy.is_split:
        strategy = with_group_size(replace(strategy, data_parallel=True), settings, ranks, gpus_per_rank)
    if ranks > 1 and not strategy.data_parallel:
        raise UserError(
            f"--strategy single on {ranks} ranks would train {ranks} unrelated copies. Use ddp or one rank."
        )
    if settings.nvme_path and name != "auto":
        require_nvme(strategy)
    for flag in settings.given & {"ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers"}:
        if strategy.uses_deepspeed or not strategy.data_parallel:
            notify(f"--{flag} tunes DDP, and has no effect under {strategy.name}.")
    if not settings.do_train and not (strategy.shards_parameters or strategy.has_stages):
        # Without training there is no optimizer state or gradient to shard.
        if strategy.uses_deepspeed:
            notify(
                f"{strategy.name} applies to training, so each device holds the whole model here. To spread it, use "
                "zero3 or mp."
            )
        strategy = PRESETS["ddp" if ranks > 1 else "single"].with_sizes_of(strategy)
    batch = _global_batch(settings, ranks // strategy.ranks_per_replica)
    # Record a DeepSpeed file's global batch size as given by the user, so that a checkpoint cannot replace it. A
    # checkpoint may replace only a derived size.
    given = settings.given | {"global_batch_size"} if settings.global_batch_size else settings.given
    return replace(settings, strategy=name, global_batch_size=batch, given=given), strategy, config


def _from_deepspeed_file(settings: Settings, path: str, name: str | None) -> tuple[Settings, Strategy, Config]:
    """Read the DeepSpeed file at `path`, and refuse it if it contradicts the flags.

    Return the settings with the file's values merged in, the strategy that the file describes, and the file's content.
    `name` is the value of --strategy, or None if the user chose no strategy.
    """
    config = user_file.read(path)
    strategy = user_file.strategy_of(config, path)
    named = preset(name) if name else strategy
    if named.is_split and not strategy.is_split:
        strategy = replace(strategy, split=named.split)
    if named.name != strategy.name:
        raise UserError(f"--strategy is {name}, but {path} is {strategy.name}. Drop one.")
    settings = user_file.merge_into(settings, config, path)
    if settings.loraplus_lr_ratio and config.get("scheduler"):
        exclusions.refuse_conflicts(
            {exclusions.LORA_PLUS: "--loraplus_lr_ratio", exclusions.FILE_SCHEDULER: f'the "scheduler" of {path}'}
        )
    return settings, with_split(strategy, settings), config


def _global_batch(settings: Settings, replicas: int) -> int:
    batch, accumulation = settings.per_device_train_batch_size, settings.gradient_accumulation_steps
    product = batch * accumulation * replicas
    if accumulation > 1 and settings.global_batch_size not in (None, product):
        raise UserError(
            f"The global batch is {settings.global_batch_size}, but {batch} rows x {accumulation} accumulation steps x "
            f"{replicas} replicas is {product}. Drop the accumulation steps: the number of micro-batches is derived."
        )
    return settings.global_batch_size or product


def for_task(
    settings: Settings,
    task: str,
    flags_class: type[TaskFlags],
    *,
    name: str,
    usual_learning_rate: float,
    continues_adapter: bool,
    generates: bool,
) -> Settings:
    """Fill in the chosen task's flags and learning rate, and refuse flags that belong only to other tasks.

    The arguments describe the task and the model:

    - `task` is what --task is set to: a built-in task's name, or the path of a Python file.
    - `name` is the task's name in error messages.
    - `usual_learning_rate` is the task's default for full fine-tuning.
    - `continues_adapter` says whether the model is an existing LoRA adapter.
    - `generates` is the task's default for --predict_with_generate.
    """
    declared, types = flags_of(flags_class), get_type_hints(flags_class)
    for flag in sorted(TASK_SPECIFIC - {*declared, *flags_class.accepts}):
        value, default = settings.value(flag), FLAGS[flag].default
        if (value or default) and value != default:
            raise UserError(f"--{flag} does nothing in {name}. Drop it, or choose another --task.")
    values = {"task": task, "learning_rate": learning_rate(settings, usual_learning_rate, continues_adapter)}
    for flag, field in declared.items():
        # Convert the value again, because if the task was inferred, a flag that several tasks declare was parsed
        # without this task's type.
        value = settings.task_values.get(flag)
        values[flag] = field.default if value is None else convert(flag, value, types[flag])
    if settings.predict_with_generate is None:
        values["predict_with_generate"] = generates and not settings.prediction_loss_only
    return settings.updated(values)


def learning_rate(settings: Settings, whole_model_rate: float, continues_adapter: bool) -> float:
    """Return the run's learning rate.

    A rate that comes from a flag, a DeepSpeed file or a checkpoint is returned unchanged. Otherwise full fine-tuning
    gets `whole_model_rate`, and training a LoRA adapter gets a higher rate that is derived from `whole_model_rate`.
    """
    if "learning_rate" in settings.forwarded or not (continues_adapter or settings.lora_rank or settings.use_peft):
        return float(settings.forwarded.get("learning_rate", whole_model_rate))
    if whole_model_rate == _SUPERVISED_RATE:
        return _SUPERVISED_ADAPTER_RATE
    # Round the product, because in floating point 10 * 1e-6 is 9.999999999999999e-06, which a resume with
    # `--learning_rate 1e-5` would not match.
    return float(f"{_ADAPTER_FACTOR * whole_model_rate:g}")
