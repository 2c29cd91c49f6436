"""What a checkpoint records of how its rows became tokens, so that the run goes on as it began.

A resumed run takes these settings wherever the command leaves them open, whatever the defaults are by then.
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
from ds_toolkit.tokenize.prompting import PromptedTask
from ds_toolkit.tokenize.chat_template import writes_date
from ds_toolkit.tokenize.prompt_format import KEY

# The languages choose the files to read, which are found by then.
_KEPT = FLAGS.keys() - {"source_lang", "target_lang"}


def data_settings(settings: Settings) -> dict[str, Any]:
    """The flags that decide a row's tokens, once the task has resolved them."""
    lengths = {"max_length": settings.max_length, "max_target_length": settings.max_target_length}
    return settings.values_with(Fact.TOKENS) | lengths


def encoding_record(task: Task) -> dict[str, Any]:
    inherits_format = isinstance(task, PromptedTask) and task.stored_format.asks is not None
    return {"settings": data_settings(task.settings), "inherits_format": inherits_format}


def as_it_began(settings: Settings, source: ModelSource, checkpoint: Checkpoint) -> Settings:
    """The settings with the checkpoint's own task, data settings and learning rate, where the command gives none."""
    run = checkpoint.state["run"]
    if record := checkpoint.state.get("data"):
        recorded = {name: value for name, value in record.get("settings", {}).items() if name in _KEPT}
    else:
        # The earliest checkpoints name no task, and are of these two.
        task = run.get("task", "seq2seq" if source.config.is_encoder_decoder else "causal_lm")
        recorded = released_defaults(settings, source, task)
        if writes_date(source.tokenizer):
            recorded["template_date"] = date.fromtimestamp(checkpoint.path.stat().st_mtime).isoformat()
    if not (record and record.get("inherits_format")):
        # The earlier releases trained by their flags alone, whatever the model remembered.
        getattr(source.tokenizer, "init_kwargs", {}).pop(KEY, None)
    if not settings.allow_changes:
        recorded["task"] = settings.task or run.get("task")
    if "learning_rate" not in settings.forwarded:
        recorded["learning_rate"] = run["learning_rate"]
    return settings.with_defaults(recorded)


def why_tokens_differ(checkpoint: Checkpoint, record: dict[str, Any]) -> str:
    """The cause, for a run whose training tokens are not the checkpoint's."""
    if not (earlier := checkpoint.state.get("data")):
        return (
            "the training rows or their tokens differ: either the rows or their flags were changed, or this release "
            "has corrected how such rows are encoded"
        )
    if changed := [
        name for name, value in record.get("settings", {}).items() if earlier["settings"].get(name, value) != value
    ]:
        return f"the training rows' tokens differ, with another --{' and --'.join(changed)}"
    if earlier["raw_rows"] != record["raw_rows"]:
        return "the training rows differ"
    return "the training rows are the same and their tokens differ, by another image, tokenizer, template or release"


def keeps_its_place(checkpoint: Checkpoint, record: dict[str, Any], order: StepOrder) -> bool:
    """Whether a run whose tokens differ from the checkpoint's has the same rows, and so goes on at its row."""
    state = checkpoint.state
    if earlier := state.get("data"):
        return bool(earlier["raw_rows"] == record["raw_rows"])
    # Without a record, only the steps of an epoch tell how many the rows were.
    position, batch = state["position"], state["run"]["global_batch_size"]
    steps_taken = position["row"] // batch * order.repeats + position.get("repeat", 0)
    share_of_epoch = state["progress"]["epoch"] - position["epoch"]
    steps_now = StepOrder(order.row_count, batch, None, order.drop_last, repeats=order.repeats)
    return bool(share_of_epoch > 0 and round(steps_taken / share_of_epoch) == len(steps_now))
