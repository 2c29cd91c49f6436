"""Check that a resumed run is the same run as the one that wrote the checkpoint.

Each checkpoint stores the run's identity: a dict of its hyperparameters, models, rows and seeds. The strategy, the
devices and the precision are not part of the identity, so a resumed run may change them.
"""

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
from ds_toolkit.utils.files import checksum

_SECOND_MODELS = ("reference_model", "teacher_model_name_or_path")
# These keys of the identity are recorded, but a resumed run may change them.
_MAY_CHANGE = ("code", "hub_commits")


def run_identity(
    settings: Settings, task: Task, rows_digest: str, row_order_seed: int | None, file_scheduler: Any
) -> dict[str, Any]:
    """Return a JSON description of the run's hyperparameters, models, user code, rows and seeds.

    This description is called the run's identity. Checkpoints store it, so that a resumed run can detect changes.
    """
    kept = Fact.CHECKED | Fact.FIXED
    identity = {name: getattr(TrainingArguments, name, None) for name in flags_with(kept)} | settings.values_with(kept)
    models = _stored_models(settings, task)
    rewards = [model.source for model in task.rewarded.rewards.models] if task.rewarded else []
    identity |= {
        "optim": settings.optim.removesuffix("_fused"),
        # A model object passed in from Python has no files to checksum. Its checkpoints hold all its weights, except
        # for an adapter's base.
        "model": settings.model_name,
        "base": None if "model" in models else task.source.revision,
        **{key: model_identity(source) for key, source in models.items()},
        **{f"the reward model {source.name}": model_identity(source, with_tokenizer=True) for source in rewards},
        "hub_commits": {
            source.name: source.revision for source in (*models.values(), *rewards) if source.name and source.revision
        },
        "code": _code_checksums(settings),
        "rows": rows_digest,
        "row_order_seed": row_order_seed,
        "deepspeed_scheduler": file_scheduler or None,
    }
    return dict(json.loads(json.dumps(identity)))


def _stored_models(settings: Settings, task: Task) -> dict[str, ModelSource]:
    """Return a dict with the `ModelSource` of the trained model, and of any teacher or reference model.

    The keys are "model", "teacher_model_name_or_path" and "reference_model". The key "model" is missing if the trained
    model has no path or hub name.
    """
    models = {"model": task.source} if task.source.name else {}
    return models | {
        flag: task.second_model.source for flag in _SECOND_MODELS if task.second_model and settings.value(flag)
    }


def _code_checksums(settings: Settings) -> dict[str, str]:
    """Return checksums of the user's code: the task's file, and the reward functions, tools and environment."""
    found, rewards = {}, settings.value("reward_funcs") or ()
    tools = [*(settings.value("tools") or ()), settings.value("environment_factory") or ""]
    for name in (settings.task or "", *rewards, *tools):
        if isinstance(name, NamedFunction):
            function = getattr(name.function, "func", name.function)
            # A function that was typed into an interactive interpreter has no source code.
            with suppress(OSError, TypeError):
                has_source = inspect.isroutine(function) or inspect.isclass(function)
                source = inspect.getsource(function if has_source else type(function))
                kind = "reward function" if name in rewards else "tool or environment"
                found[f"The {kind} {name}"] = xxhash.xxh3_128_hexdigest(source.encode())
        elif (file := name if name.endswith(".py") else name.rpartition(":")[0]) and file.endswith(".py"):
            # Ignore a missing file, because the pattern of a `regex:` reward may look like a file name without being
            # one.
            with suppress(OSError):
                found[file] = checksum(Path(file))
    return found


def with_pinned_commits(checkpoint: Checkpoint, settings: Settings) -> Settings:
    """Return settings that load each hub model at the commit that the checkpoint's run started with."""
    return settings.updated({"hub_commits": checkpoint.state["run"].get("hub_commits", {})})


def upgraded_identity(
    checkpoint: Checkpoint, identity: dict[str, Any], settings: Settings, task: Task
) -> dict[str, Any]:
    """Return the run description that the checkpoint stores, converted to this release's format.

    `identity` is the current run's description, with which the caller will compare the result. The conversion keeps a
    difference in format from looking like a changed run.

    A flag that the checkpoint lacks gets its default value. Any other missing value is copied from `identity`. A model
    checksum in the old format is replaced by the current checksum, if the model is unchanged.
    """
    # A flag that was added after the checkpoint was written counts as having had its default value. --task is the
    # exception, because the task was inferred, and a different task would change the digest of the rows.
    defaults = {name: FLAGS[name].default for name in identity.keys() & FLAGS.keys() - {"task"}}
    run: dict[str, Any] = identity | defaults | checkpoint.state["run"]
    if not (run["router_aux_loss_coef"] or identity["router_aux_loss_coef"]):
        # Both 0 and None turn the balancing loss off.
        run["router_aux_loss_coef"] = identity["router_aux_loss_coef"]
    if "hub_commits" not in checkpoint.state["run"]:
        for key, source in _stored_models(settings, task).items():
            if run[key] == released_identity(str(source.name)):
                run[key] = identity[key]
    return run


def edited_code(checkpoint: Checkpoint, identity: dict[str, Any]) -> list[str]:
    """Return the user's files and functions that were edited since the checkpoint.

    Such edits are allowed, so that the user can fix a bug and resume.
    """
    earlier = checkpoint.state["run"]["code"]
    return [name for name, current in identity["code"].items() if earlier.get(name, current) != current]


def check_resume_changes(
    checkpoint: Checkpoint, identity: dict[str, Any], data: dict[str, Any], is_allowed: bool
) -> list[str]:
    """Compare this run with the run that wrote the checkpoint, and return a phrase for each difference.

    If `is_allowed` is false, any difference raises a `UserError`. A change to a flag marked `Fact.FIXED` raises even if
    `is_allowed` is true.

    `identity` is this run's description: its hyperparameters, models, rows and seeds. `data` has this run's
    tokenisation flags and a checksum of its rows, and is used only to explain why the tokens differ. The checkpoint's
    description must already be in the current format (see `upgraded_identity`).
    """
    if not checkpoint.state["resumable"]:
        raise UserError(
            f"{checkpoint.path} holds weights only, as --save_only_model writes them. To train on with a new "
            "optimizer, give it as --model_name_or_path."
        )
    earlier = checkpoint.state["run"]
    changes = {
        key: f"{key} was {earlier[key]}, and is {current}"
        for key, current in identity.items()
        if key not in _MAY_CHANGE and earlier[key] != current
    }
    if "rows" in changes:
        changes["rows"] = why_tokens_differ(checkpoint, data)
    remedy = "Restore that, or add --allow_changes to go on as another run."
    if changes.keys() & set(flags_with(Fact.FIXED, identity["task"])):
        is_allowed = False
        remedy = (
            "Restore that, or start a new run with the checkpoint as --model_name_or_path. For a new adapter, "
            "`ds-toolkit export` it first."
        )
    if changes and not is_allowed:
        raise UserError(f"{checkpoint.path} cannot continue this run: {'; '.join(changes.values())}. {remedy}")
    return list(changes.values())
