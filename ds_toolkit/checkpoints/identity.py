"""What a checkpoint must share with the run that continues it. Strategy, devices and precision are no part of that."""

import inspect
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from transformers import TrainingArguments

from ds_toolkit.checkpoints.data_record import why_tokens_differ
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.config.facts import Fact
from ds_toolkit.config.parsing import NamedFunction
from ds_toolkit.config.settings import FLAGS, Settings, flags_with
from ds_toolkit.errors import UserError
from ds_toolkit.models.identity import model_identity, released_identity
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.task import Task
from ds_toolkit.rl.sampling import SampledTask
from ds_toolkit.utils.files import checksum

_SECOND_MODELS = ("reference_model", "teacher_model_name_or_path")
# These are recorded, and a change in them is not refused.
_NOTED = ("code", "hub_commits")


def run_identity(
    settings: Settings, task: Task, rows_digest: str, row_order_seed: int | None, file_scheduler: Any
) -> dict[str, Any]:
    kept = Fact.CHECKED | Fact.FIXED
    identity = {name: getattr(TrainingArguments, name, None) for name in flags_with(kept)} | settings.values_with(kept)
    models = _stored_models(settings, task)
    rewards = [each.source for each in task.rewards.models] if isinstance(task, SampledTask) else []
    identity |= {
        "optim": settings.optim.removesuffix("_fused"),
        # A caller's own model has no files. Its checkpoints hold all of it but an adapter's base.
        "model": settings.model_name,
        "base": None if "model" in models else task.source.revision,
        **{key: model_identity(source) for key, source in models.items()},
        **{f"the reward model {each.name}": model_identity(each, with_tokenizer=True) for each in rewards},
        "hub_commits": {
            each.name: each.revision for each in (*models.values(), *rewards) if each.name and each.revision
        },
        "code": _code_checksums(settings),
        "rows": rows_digest,
        "row_order_seed": row_order_seed,
        "deepspeed_scheduler": file_scheduler or None,
    }
    return dict(json.loads(json.dumps(identity)))


def _stored_models(settings: Settings, task: Task) -> dict[str, ModelSource]:
    """The model, and its teacher or reference, by their keys in a run's identity."""
    models = {"model": task.source} if task.source.name else {}
    return models | {flag: task.frozen.source for flag in _SECOND_MODELS if task.frozen and getattr(settings, flag)}


def _code_checksums(settings: Settings) -> dict[str, str]:
    """Checksums of the user's own code: the files of a task and of reward functions, and functions given in Python."""
    found = {}
    for name in (settings.task or "", *(settings.reward_funcs or ())):
        if isinstance(name, NamedFunction):
            function = getattr(name.function, "func", name.function)
            # A function that was typed at a prompt has no source.
            with suppress(OSError, TypeError):
                source = inspect.getsource(function if inspect.isroutine(function) else type(function))
                found[f"The reward function {name}"] = xxhash.xxh3_128_hexdigest(source.encode())
        elif (file := name if name.endswith(".py") else name.rpartition(":")[0]) and file.endswith(".py"):
            # A pattern of `regex:` may look like a file's name.
            with suppress(OSError):
                found[file] = checksum(Path(file))
    return found


def pinned_to(checkpoint: Checkpoint, settings: Settings) -> Settings:
    """The settings with which hub models load at the commits that the checkpoint's run began with."""
    return settings.updated({"hub_commits": checkpoint.state["run"].get("hub_commits", {})})


def upgraded_run(checkpoint: Checkpoint, identity: dict[str, Any], settings: Settings, task: Task) -> dict[str, Any]:
    """The checkpoint's record of its run, as it would be written today.

    A model that still has its release's checksum is the same one. What was not recorded cannot be found changed.
    """
    # A flag that is younger than the checkpoint was at its default. The task's is inferred, and shows in the rows.
    defaults = {name: FLAGS[name].default for name in identity.keys() & FLAGS.keys() - {"task"}}
    run: dict[str, Any] = identity | defaults | checkpoint.state["run"]
    if "hub_commits" not in checkpoint.state["run"]:
        for key, source in _stored_models(settings, task).items():
            if run[key] == released_identity(str(source.name)):
                run[key] = identity[key]
    return run


def edited_code(checkpoint: Checkpoint, identity: dict[str, Any]) -> list[str]:
    """The user's files and functions that were edited since the checkpoint. A mistake in one must be correctable."""
    earlier = checkpoint.state["run"]["code"]
    return [name for name, now in identity["code"].items() if earlier.get(name, now) != now]


def changes_from(checkpoint: Checkpoint, identity: dict[str, Any], data: dict[str, Any], is_allowed: bool) -> list[str]:
    """List in words how a run differs from a checkpoint's, whose record must be the `upgraded_run`.

    `data` is the job's record of its rows. Changes are refused unless they are allowed, and can be.
    """
    if not checkpoint.state["resumable"]:
        raise UserError(
            f"{checkpoint.path} holds weights only, as --save_only_model writes them. To train on with a new "
            "optimizer, give it as --model_name_or_path."
        )
    earlier = checkpoint.state["run"]
    changed = [key for key, now in identity.items() if key not in _NOTED and earlier[key] != now]
    changes = {key: f"{key} was {earlier[key]}, and is {identity[key]}" for key in changed}
    if "rows" in changes:
        changes["rows"] = why_tokens_differ(checkpoint, data)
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
