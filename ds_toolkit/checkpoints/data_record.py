"""Record the flags that affect tokenisation in a checkpoint, and restore them when the run is resumed.

If the resuming command does not give such a flag, the recorded value is used. The run therefore keeps its tokens even
if a newer release has changed the flag's default.
"""

from datetime import date
from typing import Any

from ds_toolkit.batching.steps import StepOrder
from ds_toolkit.checkpoints.released_defaults import released_defaults
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.config.facts import Fact
from ds_toolkit.config.settings import FLAGS, Settings
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.task import Task
from ds_toolkit.tokenize.chat_template import writes_date
from ds_toolkit.tokenize.prompt_format import KEY

# The language flags are not restored: they choose which files to read, and that happens before the restore.
_RESTORED_FLAGS = FLAGS.keys() - {"source_lang", "target_lang"}


def data_settings(settings: Settings) -> dict[str, Any]:
    """Return the name and value of each flag that affects how a row is tokenised, including the length limits."""
    lengths = {"max_length": settings.max_length, "max_target_length": settings.max_target_length}
    return settings.values_with(Fact.TOKENS) | lengths


def encoding_record(task: Task) -> dict[str, Any]:
    """Return a description of how the run tokenises its rows, to be stored in a checkpoint.

    "settings" has the flags that affect tokens. "inherits_format" says whether the run uses a prompt format (such as a
    system prompt) that was saved with the starting model.
    """
    inherits_format = bool(task.encoder.prompting and task.encoder.prompting.stored.prompt_kind)
    return {"settings": data_settings(task.settings), "inherits_format": inherits_format}


def with_checkpoint_defaults(settings: Settings, source: ModelSource, checkpoint: Checkpoint) -> Settings:
    """Return the settings for a resumed run, with unset flags filled in from the checkpoint.

    This covers the task, the learning rate and the flags that affect tokenisation.
    """
    run = checkpoint.state["run"]
    if record := checkpoint.state.get("data"):
        recorded = {name: value for name, value in record.get("settings", {}).items() if name in _RESTORED_FLAGS}
    else:
        # The earliest releases did not record the task, and had only these two tasks.
        task = run.get("task", "seq2seq" if source.config.is_encoder_decoder else "causal_lm")
        recorded = released_defaults(settings, source, task)
        if writes_date(source.tokenizer):
            recorded["template_date"] = date.fromtimestamp(checkpoint.path.stat().st_mtime).isoformat()
    if not (record and record.get("inherits_format")):
        # The run did not use a prompt format stored in the tokenizer (earlier releases never did), so drop it.
        getattr(source.tokenizer, "init_kwargs", {}).pop(KEY, None)
    if getattr(source.config.get_text_config(), "output_router_logits", False) and not run.get("router_aux_loss_coef"):
        # The run began without the balancing loss that the config asks for, so it goes on without.
        recorded["router_aux_loss_coef"] = 0.0
    if not settings.allow_changes:
        recorded["task"] = settings.task or run.get("task")
    if "learning_rate" not in settings.forwarded:
        recorded["learning_rate"] = run["learning_rate"]
    return settings.with_defaults(recorded)


def why_tokens_differ(checkpoint: Checkpoint, record: dict[str, Any]) -> str:
    """Explain, for an error message, why this run's training tokens differ from the checkpoint's."""
    if not (earlier := checkpoint.state.get("data")):
        return (
            "the training rows or their tokens differ: either the rows or the data flags were changed, or this "
            "release has corrected how such rows are encoded"
        )
    if changed := [
        name for name, value in record.get("settings", {}).items() if earlier["settings"].get(name, value) != value
    ]:
        return f"the training rows' tokens differ, with another --{' and --'.join(changed)}"
    if earlier["raw_rows"] != record["raw_rows"]:
        return "the training rows differ"
    return (
        "the training rows are the same and their tokens differ, which can be caused by another image, tokenizer, "
        "chat template or toolkit release"
    )


def has_same_raw_rows(checkpoint: Checkpoint, record: dict[str, Any], order: StepOrder) -> bool:
    """Return whether this run's rows, before tokenisation, are the same as those of the checkpoint's run.

    If so, the run can resume at the same row even though the rows are now tokenised differently.
    """
    state = checkpoint.state
    if earlier := state.get("data"):
        return bool(earlier["raw_rows"] == record["raw_rows"])
    # An old checkpoint has no digest of its raw rows. Compare the number of steps in an epoch instead.
    position, batch = state["position"], state["run"]["global_batch_size"]
    steps_taken = position["row"] // batch * order.repeats + position.get("repeat", 0)
    epoch_fraction = state["progress"]["epoch"] - position["epoch"]
    current_order = StepOrder(order.row_count, batch, None, order.drop_last, repeats=order.repeats)
    return bool(epoch_fraction > 0 and round(steps_taken / epoch_fraction) == len(current_order))
