"""What a checkpoint must share with the run that continues it. Strategy, devices and precision are no part of that."""

import json
from pathlib import Path
from typing import Any

import xxhash
from transformers import TrainingArguments

from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError

# With another value, the stored tensors would not fit or would mean something else.
_FIXED = ("optim", "lora_rank", "lora_alpha", "lora_target_modules", "freeze_embeddings", "add_tokens")
_OWN = (
    "global_batch_size",
    "seed",
    "dataloader_drop_last",
    "label_smoothing_factor",
    "lora_dropout",
    "disable_dropout",
    *("task", "problem_type", "embedding_loss", "similarity_scale", "pooling"),
)
_FORWARDED = (
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm"),
    *("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim_args", "neftune_noise_alpha"),
)


def run_identity(
    settings: Settings, rows_digest: str, row_order_seed: int | None, file_scheduler: Any
) -> dict[str, Any]:
    identity = {name: getattr(settings, name) for name in (*_FIXED, *_OWN)}
    identity |= {name: settings.forwarded.get(name, getattr(TrainingArguments, name, None)) for name in _FORWARDED}
    identity |= {
        "optim": settings.optim.removesuffix("_fused"),
        "model": model_identity(str(settings.model_name_or_path or settings.config_name)),
        "rows": rows_digest,
        "row_order_seed": row_order_seed,
        "deepspeed_scheduler": file_scheduler or None,
    }
    return dict(json.loads(json.dumps(identity)))


def model_identity(name: str) -> str:
    """A folder may move, so it is known by its content: its configs, and the end of each file of weights."""
    path = Path(name)
    if not path.exists():
        return name
    patterns = ("config.json", "adapter_config.json", "*.safetensors", "pytorch_model*.bin")
    digest = xxhash.xxh3_64()
    for each in sorted(each for pattern in patterns for each in path.glob(pattern)) if path.is_dir() else [path]:
        with each.open("rb") as file:
            file.seek(max(0, each.stat().st_size - 2**20))
            digest.update(file.read())
    return f"files with checksum {digest.hexdigest()}"


def changes_from(checkpoint: Checkpoint, identity: dict[str, Any], is_allowed: bool) -> list[str]:
    """In words. Unless they are allowed, and can be, any change is refused."""
    if not checkpoint.state["resumable"]:
        raise UserError(
            f"{checkpoint.path} holds weights only, as --save_only_model writes them. To train on with a new "
            "optimizer, give it as --model_name_or_path."
        )
    changes = {
        key: "the training rows or their tokens differ"
        if key == "rows"
        else f"{key} was {before}, and is {identity[key]}"
        for key, before in checkpoint.state["run"].items()
        if before != identity[key]
    }
    remedy = "Restore that, or add --allow_changes to go on as another run."
    if changes.keys() & set(_FIXED):
        remedy, is_allowed = "Restore that, or start a new run with the checkpoint as --model_name_or_path.", False
    if changes and not is_allowed:
        raise UserError(f"{checkpoint.path} cannot continue this run: {'; '.join(changes.values())}. {remedy}")
    return list(changes.values())
