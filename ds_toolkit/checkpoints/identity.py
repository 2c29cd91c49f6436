"""What a checkpoint must share with the run that continues it. Strategy, devices and precision are no part of that."""

import json
from pathlib import Path
from typing import Any

import xxhash
from transformers import TrainingArguments

from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.config.facts import Fact
from ds_toolkit.config.settings import FLAGS, Settings, flags_with
from ds_toolkit.errors import UserError

_SECOND_MODELS = ("reference_model", "teacher_model_name_or_path")


def run_identity(
    settings: Settings, rows_digest: str, row_order_seed: int | None, file_scheduler: Any
) -> dict[str, Any]:
    kept = Fact.CHECKED | Fact.FIXED
    identity = {name: getattr(TrainingArguments, name, None) for name in flags_with(kept)} | settings.values_with(kept)
    identity |= {
        "optim": settings.optim.removesuffix("_fused"),
        "model": model_identity(settings.model_name),
        **{name: model_identity(str(identity[name])) for name in _SECOND_MODELS if identity[name]},
        "rows": rows_digest,
        "row_order_seed": row_order_seed,
        "deepspeed_scheduler": file_scheduler or None,
    }
    return dict(json.loads(json.dumps(identity)))


def model_identity(name: str) -> str:
    """Identify a model by its hub name or its files.

    A folder may move, so it is known by its content: its configs, and the end of each file of weights.
    """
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
    """List in words how a run differs from a checkpoint's. Changes are refused unless they are allowed, and can be."""
    if not checkpoint.state["resumable"]:
        raise UserError(
            f"{checkpoint.path} holds weights only, as --save_only_model writes them. To train on with a new "
            "optimizer, give it as --model_name_or_path."
        )
    # A flag that is younger than the checkpoint was at its default. The task's is inferred, and shows in the rows.
    defaults = {name: FLAGS[name].default for name in identity.keys() & FLAGS.keys() - {"task"}}
    earlier = defaults | checkpoint.state["run"]
    changed = {key: before for key, before in earlier.items() if before != identity[key]}
    changes = {key: f"{key} was {before}, and is {identity[key]}" for key, before in changed.items()}
    changes |= {"rows": "the training rows or their tokens differ"} if "rows" in changes else {}
    remedy = "Restore that, or add --allow_changes to go on as another run."
    if changes.keys() & set(flags_with(Fact.FIXED)):
        is_allowed = False
        remedy = (
            "Restore that, or start a new run with the checkpoint as --model_name_or_path. For a new adapter, "
            "`ds-toolkit export` it first."
        )
    if changes and not is_allowed:
        raise UserError(f"{checkpoint.path} cannot continue this run: {'; '.join(changes.values())}. {remedy}")
    return list(changes.values())
