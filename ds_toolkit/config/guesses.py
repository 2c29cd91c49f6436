"""Guess which flag a user meant by an unknown name."""

from collections.abc import Collection

from ds_toolkit.config.foreign_keys import RENAMED
from ds_toolkit.config.legacy_flags import LEGACY_FLAGS
from ds_toolkit.errors import suggestion

# Each key lists our names for one thing, in the commands and in `Model.fit`. Its value lists the names that people try
# instead. The guess is the first name of the key that the command has.
_SYNONYMS = {
    "model_name_or_path": "model model_name model_path model_id model_dir pretrained_model_name_or_path adapter",
    "tokenizer_name": "tokenizer tokenizer_path",
    "learning_rate": "lr rate max_lr",
    "num_train_epochs epochs": "epoch n_epochs num_epochs max_epochs train_epochs",
    "max_steps": "steps num_steps train_steps num_train_steps total_steps iters iterations",
    "batch_size global_batch_size per_device_eval_batch_size": "batch bs train_batch_size total_batch_size",
    "per_device_train_batch_size": "micro_batch per_device_batch_size",
    "gradient_accumulation_steps": "grad_accum grad_accum_steps gradient_accumulation accumulation_steps",
    "data train_file validation_file input_file": "dataset data_file data_files data_path dataset_path input",
    "data train_file": "train train_data train_path train_dataset training_file",
    "validation_file validation_data": "val val_file val_data valid_file dev_file eval_file eval_data eval_dataset",
    "test_file input_file": "test test_data predict_file prompts prompt_file",
    "output_file output_dir": "output out out_dir outdir output_path save_dir save_path",
    "lora_rank": "rank r lora lora_dim",
    "lora_alpha": "alpha",
    "lora_target_modules": "target_modules",
    "load_in_4bit": "qlora 4bit use_4bit quantize",
    "max_length": "max_len max_seq_len seq_len seq_length sequence_length context_length",
    "max_new_tokens generation_max_length": "max_tokens new_tokens",
    "num_samples": "n samples",
    "devices": "gpus num_gpus n_gpus num_devices nproc nproc_per_node num_processes world_size",
    "strategy": "zero zero_stage",
    "deepspeed": "ds_config deepspeed_config",
    "dtype bf16": "precision mixed_precision torch_dtype",
    "optim": "optimiser",
    "lr_scheduler_type": "scheduler schedule lr_schedule",
    "warmup_steps": "warmup num_warmup_steps",
    "weight_decay": "wd",
    "max_grad_norm": "clip grad_clip clip_grad_norm gradient_clipping",
    "system_prompt": "system system_message",
    "resume_from_checkpoint": "resume",
    "report_to": "wandb tensorboard",
}


def synonym(name: str, known: Collection[str]) -> str | None:
    """Return the flag in `known` that means the same as `name`, such as learning_rate for lr, or else None."""
    meant = (ours for ours, others in _SYNONYMS.items() if name.lower() in f"{ours} {others}".split())
    return next((flag for ours in meant for flag in ours.split() if flag in known), None)


def guess(name: str, known: Collection[str], dashes: str = "", preferred: Collection[str] = ()) -> str:
    """Return a sentence that suggests a `known` flag for the unknown flag `name`, or "" if no flag is similar.

    A match among the `preferred` flags wins over a match among the other known flags.
    """
    exact = LEGACY_FLAGS[name].name if name in LEGACY_FLAGS else RENAMED.get(name)
    for flags in (preferred, known):
        if exact is not None and exact in flags:
            return f" For {dashes + name if dashes else repr(name)}, use {dashes}{exact}."
        if flag := synonym(name, flags):
            return f" Did you mean {dashes}{flag}?"
    return suggestion(name, known, dashes)
