"""List the keys that a DeepSpeed config file may have, so that a file can be checked without importing DeepSpeed.

The import is avoided because DeepSpeed imports torch. A test compares these lists with DeepSpeed's own keys.
"""

_ZERO = "zero_optimization"

STAGE_3_ONLY = (
    *(
        f"stage3_{key}"
        for key in ("prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold")
    ),
    *(f"stage3_{key}" for key in ("max_live_parameters", "max_reuse_distance", "gather_16bit_weights_on_model_save")),
    *(f"stage3_{key}" for key in ("module_granularity_threshold", "use_all_reduce_for_fetch_params")),
    "stage3_allgather_sequential",
    *("sub_group_size", "zero_hpz_partition_size", "memory_efficient_linear", "leaf_module", "override_module_apply"),
    "log_trace_cache_warnings",
)
STAGES_1_AND_2_ONLY = (
    *("allgather_partitions", "allgather_bucket_size", "round_robin_gradients", "use_multi_rank_bucket_allreduce"),
    *("ignore_unused_parameters", "parameter_alignment", "retain_gpu_grad_partition_until_step"),
)
_OFFLOAD = ("device", "nvme_path", "buffer_count", "pin_memory")
# The keys of each section, with "" for the top level. DeepSpeed itself checks the sections that are not listed.
KNOWN: dict[str, tuple[str, ...]] = {
    "": (
        *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
        *("optimizer", "scheduler", "fp16", "bf16", "data_types", _ZERO, "aio", "pipeline", "tensor_parallel"),
        *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "communication_data_type"),
        *("prescale_gradients", "gradient_predivide_factor", "disable_allgather", "disable_python_gc"),
        *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "log_level"),
        *("tensorboard", "wandb", "comet", "csv_monitor", "flops_profiler", "comms_logger", "timers"),
    ),
    _ZERO: (
        *("stage", "contiguous_gradients", "reduce_scatter", "reduce_bucket_size", "overlap_comm"),
        *("offload_optimizer", "offload_param", "enable_sanity_checks", *STAGE_3_ONLY, *STAGES_1_AND_2_ONLY),
    ),
    f"{_ZERO}.offload_optimizer": (*_OFFLOAD, "pipeline_read", "pipeline_write", "fast_init", "ratio"),
    f"{_ZERO}.offload_param": (*_OFFLOAD, "buffer_size", "max_in_cpu"),
    "fp16": (
        *("enabled", "auto_cast", "loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis"),
        *("consecutive_hysteresis", "min_loss_scale"),
    ),
    "bf16": ("enabled", "immediate_grad_update", "check_grad_overflow"),
    "optimizer": ("type", "params", "legacy_fusion"),
    "scheduler": ("type", "params"),
    "aio": ("block_size", "queue_depth", "intra_op_parallelism", "single_submit", "overlap_events", "use_gds"),
}

# Old keys, each with the name that DeepSpeed and transformers both know today.
RENAMED = {
    "bfloat16": "bf16",
    "aio.thread_count": "intra_op_parallelism",
    f"{_ZERO}.stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
    **{f"{_ZERO}.{key.removeprefix('stage3_')}": key for key in STAGE_3_ONLY if key.startswith("stage3_")},
}
OFFLOAD_SWITCHES = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "cpu_offload_params": "offload_param",
}

# Keys that DeepSpeed has removed, each with advice.
REMOVED = {
    "amp": 'Use "bf16" or "fp16" instead.',
    "elasticity": "A run here resumes on any number of devices without it.",
    **dict.fromkeys(("nebula", "compression_training", "quantize_training", "sparse_gradients", "eigenvalue"), ""),
    **dict.fromkeys(("sparse_attention", "progressive_layer_drop", "curriculum_learning", "graph_harvesting"), ""),
    **dict.fromkeys((f"{_ZERO}.{key}" for key in ("mics_shard_size", "mics_hierarchical_params_gather")), ""),
    f"{_ZERO}.zeropp_loco_param": "",
}
_INEXACT = "it would make the trained weights differ from those of the other strategies"
_ELSEWHERE = "it replaces a part of the run that the toolkit controls"
UNSUPPORTED = {
    "sequence_parallel_size": "--sequence_parallel sets Ulysses up, and weighs micro-batches by their tokens",
    **dict.fromkeys(("torch_autocast", "weight_quantization", "data_efficiency"), _INEXACT),
    **dict.fromkeys(("fp16.fp16_master_weights_and_grads", "bf16.bf16_master_weights_and_grads"), _INEXACT),
    "bf16.bf16_optimizer_states": _INEXACT,
    **{f"{_ZERO}.zero_quantized_{key}": _INEXACT for key in ("weights", "nontrainable_weights", "gradients")},
    f"{_ZERO}.zenflow": _INEXACT,
    **dict.fromkeys(("autotuning", "hybrid_engine", "datastates"), _ELSEWHERE),
    "expert_parallel": "--expert_parallel divides the experts, and keeps the model's own layers",
    **dict.fromkeys(
        (f"{_ZERO}.{key}" for key in ("reflow", "legacy_stage1", "offload_optimizer.super_offload")), _ELSEWHERE
    ),
}
_CHECKPOINTS = "The toolkit writes checkpoints in its own format, which resumes under any layout."
NO_EFFECT = {
    "activation_checkpointing": "Hugging Face models do not read it; use --activation_checkpointing.",
    "compile": "DeepCompile is not used; --torch_compile compiles each block, under any ZeRO stage.",
    "dataloader_drop_last": "Use --dataloader_drop_last.",
    "data_types.grad_accum_dtype": "Gradients are always summed in fp32.",
    "checkpoint": _CHECKPOINTS,
    **{
        f"{_ZERO}.{key}": _CHECKPOINTS
        for key in ("load_from_fp32_weights", "elastic_checkpoint", "pipeline_loading_checkpoint")
    },
    f"{_ZERO}.compute_grad_norm": "The norm is always logged.",
    f"{_ZERO}.save_muon_momentum_buffer_in_memory": "Muon is not used.",
    f"{_ZERO}.offload_optimizer.cpuadam_cores_perc": "It belongs to super_offload.",
}
