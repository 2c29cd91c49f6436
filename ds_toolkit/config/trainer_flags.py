"""The `TrainingArguments` fields that are not in `Settings`: passed on as they are, or refused.

They are spelt out so that flags parse without importing torch. A test holds both tables against transformers.
"""

from typing import Any, NamedTuple

FORWARDED: dict[str, Any] = {
    "num_train_epochs": float,
    "max_steps": int,
    "learning_rate": float,
    "lr_scheduler_type": str,
    "lr_scheduler_kwargs": dict,
    "warmup_steps": float,
    "optim_args": str,
    "weight_decay": float,
    "adam_beta1": float,
    "adam_beta2": float,
    "adam_epsilon": float,
    "max_grad_norm": float,
    "tf32": bool,
    "activation_checkpointing": bool,
    "activation_checkpointing_kwargs": dict,
    "gradient_checkpointing": bool,
    "gradient_checkpointing_kwargs": dict,
    "neftune_noise_alpha": float,
    "torch_empty_cache_steps": int,
    "logging_strategy": str,
    "logging_first_step": bool,
    "log_level": str,
    "log_level_replica": str,
    "disable_tqdm": bool,
    "report_to": list[str],
    "run_name": str,
    "project": str,
    "trackio_space_id": str,
    "trackio_bucket_id": str,
    "trackio_static_space_id": str,
    "eval_strategy": str,
    "eval_steps": float,
    "eval_delay": float,
    "eval_on_start": bool,
    "save_only_model": bool,
    "save_strategy": str,
    "save_steps": float,
    "save_total_limit": int,
    "load_best_model_at_end": bool,
    "metric_for_best_model": str,
    "greater_is_better": bool,
    "full_determinism": bool,
    "dataloader_num_workers": int,
    "dataloader_pin_memory": bool,
    "dataloader_persistent_workers": bool,
    "dataloader_prefetch_factor": int,
    "ddp_find_unused_parameters": bool,
    "ddp_bucket_cap_mb": int,
    "ddp_broadcast_buffers": bool,
}


class Refusal(NamedTuple):
    reason: str
    # The value that says what the toolkit does anyway, and so is accepted.
    harmless: Any = None


_HUB = "Nothing is uploaded; run `hf upload REPO OUTPUT_DIR` afterwards."
_NO_LOGITS = "Evaluation never collects logits, so there is nothing to tune."
_COLUMNS = "Columns are recognised, or named with --source_column and --target_column."
_SORTED = "Each step's rows are already packed or length-sorted, and balanced over the ranks."
_FSDP = "Sharding is DeepSpeed's here; use --strategy zero3."
_LAYOUT = "Use --strategy or --deepspeed."
_EVAL_PRECISION = "Evaluation runs in the run's precision; use --bf16 or --fp16."

REFUSED: dict[str, Refusal] = {
    "fsdp": Refusal(_FSDP),
    "fsdp_config": Refusal(_FSDP),
    "parallelism_config": Refusal(_LAYOUT),
    "accelerator_config": Refusal(_LAYOUT),
    "ddp_static_graph": Refusal("A static graph cannot follow a varying number of micro-batches.", False),
    "average_tokens_across_devices": Refusal("A step's loss is always the mean over all of its tokens.", True),
    "auto_find_batch_size": Refusal(
        "It would change the global batch; lower --per_device_train_batch_size and keep --global_batch_size.", False
    ),
    "optim_target_modules": Refusal("Optimizers that project or reshape gradients are not supported."),
    "bf16_full_eval": Refusal(_EVAL_PRECISION, False),
    "fp16_full_eval": Refusal(_EVAL_PRECISION, False),
    "torch_compile_backend": Refusal("--torch_compile compiles with Inductor, the only backend that is tested."),
    "torch_compile_mode": Refusal("CUDA graphs and autotuning need fixed shapes; use --torch_compile alone."),
    "liger_kernel_config": Refusal("--use_liger_kernel takes Liger's norm, rotary and MLP kernels, and not its loss."),
    "use_cache": Refusal("Training keeps no key-value cache, and generation always does.", False),
    "log_on_each_node": Refusal("Only the first rank logs.", False),
    "logging_nan_inf_filter": Refusal("A non-finite loss stops the run instead of being hidden.", False),
    "include_num_input_tokens_seen": Refusal("metrics.jsonl always counts the tokens.", False),
    "skip_memory_metrics": Refusal("run.json always records the memory.", False),
    "debug": Refusal("Its hooks read logits that are never computed here."),
    "eval_do_concat_batches": Refusal(_NO_LOGITS, True),
    "eval_use_gather_object": Refusal(_NO_LOGITS, False),
    "eval_accumulation_steps": Refusal(_NO_LOGITS),
    "include_for_metrics": Refusal(_NO_LOGITS),
    "batch_eval_metrics": Refusal(_NO_LOGITS, False),
    "save_on_each_node": Refusal("Checkpoints need one folder that every machine sees.", False),
    "enable_jit_checkpoint": Refusal("SIGTERM and Ctrl-C always save a checkpoint.", True),
    "restore_callback_states_from_checkpoint": Refusal("No callback here has state of its own.", False),
    "ignore_data_skip": Refusal("Resuming jumps to the right row at no cost.", False),
    "push_to_hub": Refusal(_HUB, False),
    "hub_token": Refusal(_HUB + " Downloads take their token from HF_TOKEN."),
    "hub_private_repo": Refusal(_HUB),
    "hub_model_id": Refusal(_HUB),
    "hub_strategy": Refusal(_HUB),
    "hub_always_push": Refusal(_HUB, False),
    "hub_revision": Refusal(_HUB),
    "dataloader_in_order": Refusal("Ranks must take their steps in the same order.", True),
    "dataloader_multiprocessing_context": Refusal("Workers are forked, so that they share the mapped rows.", "fork"),
    "remove_unused_columns": Refusal(_COLUMNS, True),
    "label_names": Refusal(_COLUMNS),
    "length_column_name": Refusal(_SORTED),
}
