"""List keys of other fine-tuning tools' settings files, such as Axolotl's, and what each key means here.

A key either corresponds to one of our flags, is not needed in this toolkit, or is not supported.
"""

LLAMA_FACTORY = {
    "cutoff_len": "max_length",
    "default_system": "system_prompt",
    "enable_liger_kernel": "use_liger_kernel",
    "early_stopping_steps": "early_stopping_patience",
    "freeze_multi_modal_projector": "freeze_projector",
    "image_max_pixels": "max_pixels",
    "max_samples": "max_train_samples",
    "media_dir": "image_folder",
    "moe_aux_loss_coef": "router_aux_loss_coef",
    "train_on_prompt": "train_on_inputs",
    "val_size": "validation_split",
}
AXOLOTL = {
    "base_model": "model_name_or_path",
    "chat_template_jinja": "chat_template",
    "context_parallel_size": "sequence_parallel",
    "dataset_processes": "preprocessing_num_workers",
    "default_system_message": "system_prompt",
    "eval_batch_size": "per_device_eval_batch_size",
    "expert_parallel_size": "expert_parallel",
    "lr_scheduler": "lr_scheduler_type",
    "micro_batch_size": "per_device_train_batch_size",
    "num_epochs": "num_train_epochs",
    "optimizer": "optim",
    "sample_packing": "packing",
    "sequence_len": "max_length",
    "sequence_parallel_degree": "sequence_parallel",
    "tokenizer_config": "tokenizer_name",
    "tokens": "add_tokens",
    "val_set_size": "validation_split",
    "wandb_name": "run_name",
}
TRL = {"tokenizer_name_or_path": "tokenizer_name", "use_liger": "use_liger_kernel"}
# The keys that describe a new adapter, in any of the tools.
LORA = {
    **{name: name for name in ("use_dora", "use_rslora", "lora_modules_to_save", "lora_target_parameters")},
    "loraplus_lr_ratio": "loraplus_lr_ratio",
    "additional_target": "lora_modules_to_save",
    "peft_use_dora": "use_dora",
    "peft_use_rslora": "use_rslora",
}
# The message about an unknown flag suggests our name for any of these keys.
RENAMED = (
    LLAMA_FACTORY
    | AXOLOTL
    | TRL
    | LORA
    | {"quantization_bit": "load_in_4bit", "lora_target": "lora_target_modules", "dataset": "train_file"}
)

NEEDLESS = {
    **dict.fromkeys(
        ("flash_attention", "flash_attn", "sdp_attention", "xformers_attention", "use_flash_attention_2"),
        "packed rows get torch's own flash attention",
    ),
    **dict.fromkeys(
        ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "use_unsloth", "use_unsloth_gc"),
        "it only changes the speed",
    ),
    **dict.fromkeys(
        ("pad_to_sequence_len", "pad_to_multiple_of", "padding_free", "pad_token"),
        "padding never reaches the loss, and packed rows have none",
    ),
    **dict.fromkeys(("eval_sample_packing", "eval_packing", "neat_packing"), "rows never attend to each other"),
    **dict.fromkeys(("model_type", "tokenizer_type"), "it follows from the model"),
    **dict.fromkeys(("dataset_prepared_path", "tokenized_path"), "tokenised rows are always cached"),
    **dict.fromkeys(("cut_cross_entropy", "liger_fused_linear_cross_entropy"), "the loss never holds the full logits"),
    **dict.fromkeys(("bnb_4bit_quant_storage", "bnb_4bit_compute_dtype"), "it is the run's precision"),
    "quantize_moe_experts": "a base in 4 bits has its experts in 4 bits",
    "video_max_pixels": "no video is read",
    "plot_loss": "every run draws loss.png",
    "strict": "unknown keys are always refused",
    "eval_on_each_dataset": "validation files are always scored apart",
}

_QUANTISED = "a base is quantised here only in 4 bits, with bitsandbytes; `ds-toolkit plan` says what fits"
_TRACKER = "set it in the tracker's own environment variable"
UNSUPPORTED = {
    **dict.fromkeys(("load_in_8bit", "quantization_bit", "quantization_method"), _QUANTISED),
    **dict.fromkeys(("bnb_4bit_quant_type", "use_bnb_nested_quant", "double_quantization", "gptq"), _QUANTISED),
    "loraplus_lr_embedding": "under LoRA+, only the B matrices have a rate of their own",
    **dict.fromkeys(
        ("loss_watchdog_threshold", "loss_watchdog_patience"),
        "a run stops when its loss is not finite, and not when it is high",
    ),
    **dict.fromkeys(("wandb_project", "wandb_entity", "wandb_watch", "wandb_log_model", "wandb_mode"), _TRACKER),
    **dict.fromkeys(("mlflow_tracking_uri", "mlflow_experiment_name"), _TRACKER),
    **dict.fromkeys(("max_prompt_length", "max_prompt_len"), "max_length bounds a prompt together with its answer"),
    **dict.fromkeys(("truncation_mode", "truncation_side"), "a row that is cut loses its end"),
    "mask_history": "every assistant turn is learnt, unless the data gives it a weight of 0",
    "rope_scaling": "the model's config is used as it is; set the scaling in its config.json",
    "streaming": "--streaming reads files, not datasets by name; give it with --train_file and --max_steps",
    "eos_token": "the tokenizer keeps its end token, and a chat ends as its template does",
}
