"""Completing what the user left out, and refusing flags that do not go together. None of this imports torch."""

import logging
from dataclasses import replace
from pathlib import Path

from ds_toolkit.config.deepspeed import user_file
from ds_toolkit.config.deepspeed.generate import Config, generate
from ds_toolkit.config.parallelism import with_group_size, with_split
from ds_toolkit.config.settings import FLAGS, Settings, listed
from ds_toolkit.config.strategy import PRESETS, Strategy, preset, require_known_optimizer
from ds_toolkit.errors import UserError
from ds_toolkit.utils.files import existing_paths

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
SAMPLE = Path(__file__).parents[1] / "data" / "sample"
_SAMPLE_RUN = {
    "validation_file": str(SAMPLE / "validation.jsonl"),
    "num_train_epochs": 2.0,
    "learning_rate": 3e-4,
    "logging_steps": 1,
    "save_strategy": "no",
    "generation_max_length": 32,
    "sample_prompt": "What is a compiler?",
}
_DATA_FLAGS = ("train_file", "validation_file", "test_file", "data_dir")


def complete(settings: Settings, trains: bool) -> Settings:
    """Fill in the model, the data and what to do with them."""
    for flag in _DATA_FLAGS:
        names = listed(getattr(settings, flag))
        for name in names:
            existing_paths(name, f"--{flag}")
        if twice := [name for at, name in enumerate(names) if Path(name) in map(Path, names[:at])]:
            raise UserError(f"--{flag} names {twice[0]} twice. Name it once; --train_weights repeats a source.")
    if not trains:
        if settings.do_train or settings.train_file or settings.resume_from_checkpoint:
            raise UserError("`evaluate` does not train. Give the rows as --validation_file, or use `train`.")
        settings = replace(settings, do_train=False)
    has_data = settings.dataset_name or any(getattr(settings, flag) for flag in _DATA_FLAGS)
    defaults = []
    if not settings.model_name:
        if settings.do_train is False or settings.given & {"model_name_or_path", "config_name"}:
            raise UserError("Name the model with --model_name_or_path.")
        settings = replace(settings, model_name_or_path=DEFAULT_MODEL)
        defaults.append(f"the model {DEFAULT_MODEL} (choose with --model_name_or_path)")
    if not has_data and settings.do_train is not False:
        sample = _SAMPLE_RUN | ({"validation_file": None} if settings.validation_split else {})
        if settings.reward_funcs:
            sample["max_completion_length"] = sample.pop("generation_max_length")
        settings = replace(settings, train_file=str(SAMPLE / "train.jsonl")).with_defaults(sample)
        settings = settings.with_defaults({"eval_on_start": settings.do_eval is not False})
        if not settings.given & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
            settings = settings.with_defaults({"global_batch_size": 8})
        defaults.append("a short run on a small model-written sample (choose with --train_file)")
    if defaults:
        logger.info(f"Using the defaults: {', and '.join(defaults)}.")
    if settings.config_name and settings.lora_rank:
        logger.info("The random base weights are not saved, so this adapter serves for timing only.")
    if settings.do_train is None:
        settings = replace(settings, do_train=settings.has_training_rows)
    if settings.kernel_flag and not settings.do_train:
        logger.info(f"{settings.kernel_flag} applies to training steps, and this run has none.")
    if settings.use_peft and "lora_target_modules" not in settings.given:
        logger.info("LoRA goes on every linear layer. For PEFT's usual two, add --lora_target_modules q_proj v_proj.")
    elif settings.use_peft is False:
        logger.info("--use_peft is off, so the whole model is trained, whatever the LoRA flags say.")
    _refuse_idle_flags(settings)
    return with_early_stopping(settings)


def with_early_stopping(settings: Settings) -> Settings:
    """Fill in what early stopping needs: evaluations, a metric, and checkpoints from which the best model comes."""
    if not settings.early_stopping_patience:
        return settings
    given = settings.forwarded
    usual = {"eval_strategy": "steps" if "eval_steps" in given else "epoch", "metric_for_best_model": "loss"}
    if (strategy := given.get("eval_strategy", usual["eval_strategy"])) == "no":
        raise UserError("--early_stopping_patience counts evaluations, and there are none. Drop --eval_strategy no.")
    saving = {"save_strategy": "steps" if "save_steps" in given else strategy}
    return settings.with_defaults(usual | saving | {"load_best_model_at_end": given.get("save_strategy") != "no"})


def lone_flags(settings: Settings) -> dict[str, str]:
    """The flags that are set without the one that they need, each with that."""
    needs = {name: flag.metadata["needs"] for name, flag in FLAGS.items() if getattr(settings, name)}
    return {name: needed for name, needed in needs.items() if needed and not getattr(settings, needed)}


def _refuse_idle_flags(settings: Settings) -> None:
    for name, needed in lone_flags(settings).items():
        raise UserError(f"--{name} does nothing without --{needed}. Add that, or drop --{name}.")
    for name in ("train_weights", "validation_split", "early_stopping_patience", "push_to_hub", "loraplus_lr_ratio"):
        if getattr(settings, name) and not settings.do_train:
            raise UserError(f"--{name} is for training, and this run has none. Drop it.")
    if not settings.do_train and settings.lora_rank:
        raise UserError("--lora_rank adds a new adapter to train. To evaluate one, give it as --model_name_or_path.")
    if settings.forwarded.get("max_steps") == 0 or settings.forwarded.get("num_train_epochs") == 0:
        raise UserError("The run would have no steps. Give a positive --max_steps or --num_train_epochs.")


def choose_strategy(settings: Settings, ranks: int, gpus_per_rank: int = 0) -> tuple[Settings, Strategy, Config]:
    """The strategy, its DeepSpeed config with any "auto" still in it, and the settings with that config's values.

    Their `strategy` is "auto" where the choice is still open.
    """
    require_known_optimizer(settings.optim)
    if settings.strategy == "auto":
        settings = replace(settings, strategy=None)
    if settings.expert_parallel and not settings.do_train:
        logger.info("--expert_parallel applies to training. To spread the model here, use zero3 or mp.")
        settings = replace(settings, expert_parallel=None)
    for flag, divided in (("expert_parallel", "the experts"), ("sequence_parallel", "each micro-batch")):
        if ranks % (size := getattr(settings, flag) or 1):
            raise UserError(
                f"--{flag} divides {divided} among {size} ranks, and the job has {ranks}. Start {size} ranks, or a "
                f"multiple: --devices {size}."
            )
    if settings.deepspeed is not None:
        config = user_file.read(settings.deepspeed)
        strategy = user_file.strategy_of(config, settings.deepspeed)
        named = preset(settings.strategy) if settings.strategy else strategy
        if named.is_split and not strategy.is_split:
            strategy = replace(strategy, split=named.split)
        if named.name != strategy.name:
            raise UserError(
                f"--strategy is {settings.strategy}, but {settings.deepspeed} is {strategy.name}. Drop one."
            )
        settings = user_file.merge_into(settings, config, settings.deepspeed)
        strategy = with_split(strategy, settings)
        if settings.loraplus_lr_ratio and config.get("scheduler"):
            raise UserError(
                f'The "scheduler" of {settings.deepspeed} gives all weights one rate, whatever --loraplus_lr_ratio '
                "says. Remove it, and use --lr_scheduler_type."
            )
    else:
        strategy = with_split(preset(settings.strategy or ("ddp" if ranks > 1 else "single")), settings)
        config = generate(strategy)
        if settings.strategy is None and not strategy.is_split and settings.do_train:
            # The planner may replace this strategy, but the global batch stays the one that follows from it.
            settings = replace(settings, strategy="auto")
    if strategy.is_split:
        strategy = with_group_size(replace(strategy, data_parallel=True), settings, ranks, gpus_per_rank)
    if ranks > 1 and not strategy.data_parallel:
        raise UserError(
            f"--strategy single on {ranks} ranks would train {ranks} unrelated copies. Use ddp or one rank."
        )
    if settings.nvme_path and not strategy.uses_nvme and settings.strategy != "auto":
        raise UserError(f"--nvme_path does nothing under {strategy.name}. Use --strategy zero3-nvme, or drop it.")
    for flag in settings.given & {"ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers"}:
        if strategy.uses_deepspeed or not strategy.data_parallel:
            logger.info(f"--{flag} tunes DDP, and has no effect under {strategy.name}.")
    if not settings.do_train and not (strategy.shards_parameters or strategy.has_stages):
        # Without training there is no optimizer state or gradient to shard.
        asked, strategy = strategy, PRESETS["ddp" if ranks > 1 else "single"].with_sizes_of(strategy)
        if asked.uses_deepspeed:
            logger.info(
                f"{asked.name} applies to training, so each device holds the whole model here. To spread it, use "
                "zero3 or mp."
            )
    return _with_global_batch(settings, ranks // strategy.ranks_per_replica), strategy, config


def _with_global_batch(settings: Settings, replicas: int) -> Settings:
    batch, accumulation = settings.per_device_train_batch_size, settings.gradient_accumulation_steps
    product = batch * accumulation * replicas
    if settings.global_batch_size is None:
        return replace(settings, global_batch_size=product)
    if accumulation > 1 and settings.global_batch_size != product:
        raise UserError(
            f"The global batch is {settings.global_batch_size}, but {batch} rows x {accumulation} accumulation steps x "
            f"{replicas} replicas is {product}. Drop the accumulation steps: the number of micro-batches is derived."
        )
    # Even if a DeepSpeed file set it: only a derived one gives way to a checkpoint's.
    return replace(settings, given=settings.given | {"global_batch_size"})
