"""List the fields of `TrainingArguments` that `config.groups` does not declare as flags.

A field in `FORWARDED` is passed to transformers unchanged, and a field in `REFUSED` gives an error. The fields are
written out by hand so that parsing flags does not import torch. A test compares both tables with transformers.
"""

from typing import Any, NamedTuple

from ds_toolkit.config.facts import CHECKED, FULL_RUN, GENERATE, NO_FACTS, PER_CALL, Declarations, Fact, flag


def _typed(kind: Any, facts: Fact = NO_FACTS, text: str = "", **limits: Any) -> Any:
    """Declare a flag of type `kind` that is passed on to `TrainingArguments`.

    --help shows `text` as the flag's description. Without a `text`, --help lists only the flag's name.
    """
    declared = flag(None, text, facts, **limits)
    declared.type = kind
    return declared


FORWARDED: Declarations = {
    "num_train_epochs": _typed(float, FULL_RUN | PER_CALL, "passes over the training rows (default: 3)", at_least=0),
    "max_steps": _typed(int, FULL_RUN | PER_CALL, "train for this many optimizer steps, instead of whole epochs"),
    "learning_rate": _typed(
        float,
        CHECKED,
        "default: 5e-5, and 2e-4 for a LoRA adapter; dpo, simpo, orpo, kto and grpo: 1e-6, and 1e-5 for an adapter; "
        "reward: 1e-4, and 1e-3 for an adapter",
        at_least=0,
    ),
    "lr_scheduler_type": _typed(str, CHECKED),
    "lr_scheduler_kwargs": _typed(dict, CHECKED),
    "warmup_steps": _typed(float, CHECKED, at_least=0),
    "optim_args": _typed(str, CHECKED),
    "weight_decay": _typed(float, CHECKED, at_least=0),
    "adam_beta1": _typed(float, CHECKED, at_least=0, below=1),
    "adam_beta2": _typed(float, CHECKED, at_least=0, below=1),
    "adam_epsilon": _typed(float, CHECKED, at_least=0),
    "max_grad_norm": _typed(float, CHECKED, at_least=0),
    "tf32": _typed(bool),
    "activation_checkpointing": _typed(bool, text="save memory by recomputing blocks in the backward pass"),
    "activation_checkpointing_kwargs": _typed(dict),
    "gradient_checkpointing": _typed(bool),
    "gradient_checkpointing_kwargs": _typed(dict),
    "neftune_noise_alpha": _typed(float, CHECKED),
    "torch_empty_cache_steps": _typed(int),
    "logging_strategy": _typed(str, FULL_RUN),
    "logging_first_step": _typed(bool),
    "log_level": _typed(str),
    "log_level_replica": _typed(str),
    "disable_tqdm": _typed(bool, GENERATE),
    "report_to": _typed(list[str], FULL_RUN),
    "run_name": _typed(str),
    "project": _typed(str),
    "trackio_space_id": _typed(str),
    "trackio_bucket_id": _typed(str),
    "trackio_static_space_id": _typed(str),
    "eval_strategy": _typed(str, FULL_RUN | PER_CALL),
    "eval_steps": _typed(float, FULL_RUN, at_least=0),
    "eval_delay": _typed(float),
    "eval_on_start": _typed(bool, FULL_RUN),
    "save_only_model": _typed(bool),
    "save_strategy": _typed(str, FULL_RUN),
    "save_steps": _typed(float, FULL_RUN, at_least=0),
    "save_total_limit": _typed(int),
    "load_best_model_at_end": _typed(bool, FULL_RUN),
    "metric_for_best_model": _typed(str, FULL_RUN),
    "greater_is_better": _typed(bool),
    "full_determinism": _typed(bool),
    "dataloader_num_workers": _typed(int, at_least=0),
    "dataloader_pin_memory": _typed(bool),
    "dataloader_persistent_workers": _typed(bool),
    "dataloader_prefetch_factor": _typed(int),
    "ddp_find_unused_parameters": _typed(bool),
    "ddp_bucket_cap_mb": _typed(int),
    "ddp_broadcast_buffers": _typed(bool),
}


class Refusal(NamedTuple):
    """Why a `TrainingArguments` flag is not supported. The flag is still accepted if its value is `harmless`."""

    reason: str
    # The one value that is accepted, because it describes what the toolkit does anyway.
    harmless: Any = None


_HUB = "--push_to_hub uploads only the finished model, and no checkpoints."
_NO_LOGITS = "Evaluation never collects logits, so there is nothing to tune."
_COLUMNS = "Columns are recognised by their names. For other names, use --source_column and --target_column."
_FSDP = "This toolkit shards with DeepSpeed, and not with FSDP; use --strategy zero3."
_LAYOUT = "Use --strategy or --deepspeed."
_EVAL_PRECISION = "Evaluation runs in the run's precision; use --bf16 or --fp16."

REFUSED: dict[str, Refusal] = {
    "fsdp": Refusal(_FSDP),
    "fsdp_config": Refusal(_FSDP),
    "parallelism_config": Refusal(_LAYOUT),
    "accelerator_config": Refusal(_LAYOUT),
    "ddp_static_graph": Refusal(
        "DDP's static graph needs the same number of micro-batches in every step, and here the number varies.", False
    ),
    "average_tokens_across_devices": Refusal("A step's loss is always the mean over all of its tokens.", True),
    "optim_target_modules": Refusal("Optimizers that project or reshape gradients are not supported."),
    "bf16_full_eval": Refusal(_EVAL_PRECISION, False),
    "fp16_full_eval": Refusal(_EVAL_PRECISION, False),
    "torch_compile_backend": Refusal("--torch_compile compiles with Inductor, the only backend that is tested."),
    "torch_compile_mode": Refusal("CUDA graphs and autotuning need fixed shapes; use --torch_compile alone."),
    "liger_kernel_config": Refusal(
        "The choice is fixed: --use_liger_kernel uses Liger's norm, rotary and MLP kernels, and not its loss."
    ),
    "use_cache": Refusal("Training keeps no key-value cache, and generation always does.", False),
    "log_on_each_node": Refusal("Only the first rank logs.", False),
    "logging_nan_inf_filter": Refusal("A non-finite loss stops the run instead of being hidden.", False),
    "include_num_input_tokens_seen": Refusal("metrics.jsonl always counts the tokens.", False),
    "skip_memory_metrics": Refusal("run.json always records the memory.", False),
    "debug": Refusal("The debugging hooks read the full logits, which this toolkit never computes."),
    "eval_do_concat_batches": Refusal(_NO_LOGITS, True),
    "eval_use_gather_object": Refusal(_NO_LOGITS, False),
    "eval_accumulation_steps": Refusal(_NO_LOGITS),
    "include_for_metrics": Refusal(_NO_LOGITS),
    "batch_eval_metrics": Refusal(_NO_LOGITS, False),
    "save_on_each_node": Refusal("Checkpoints need one folder that every machine sees.", False),
    "enable_jit_checkpoint": Refusal("SIGTERM and Ctrl-C always save a checkpoint.", True),
    "restore_callback_states_from_checkpoint": Refusal(
        "A resumed run rebuilds the state of early stopping from the logged scores.", False
    ),
    "ignore_data_skip": Refusal("A resumed run jumps straight to its next row, so skipping data takes no time.", False),
    "hub_token": Refusal("A token given as a flag would be visible in run.json and in the process list. Set HF_TOKEN."),
    "hub_strategy": Refusal(_HUB, "end"),
    "hub_always_push": Refusal(_HUB, False),
    "dataloader_in_order": Refusal("Ranks must take their steps in the same order.", True),
    "dataloader_multiprocessing_context": Refusal(
        "Dataloader workers are always forked, so that they share the memory-mapped data.", "fork"
    ),
    "remove_unused_columns": Refusal(_COLUMNS, True),
    "label_names": Refusal(_COLUMNS),
    "use_vllm": Refusal(
        "vLLM's samples depend on its batches, so a run could not be repeated or resumed exactly.", False
    ),
    "length_column_name": Refusal("Each step's rows are already packed or length-sorted, and balanced over the ranks."),
}
