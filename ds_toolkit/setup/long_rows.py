"""Handle rows that are longer than a run's length limit, and report how many rows and tokens are lost."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import UserError
from ds_toolkit.tasks.task import Task
from ds_toolkit.utils import words
from ds_toolkit.utils.notices import notify

# The largest fraction of a source's training rows that may be dropped if the user gave no --long_rows.
_MOST_LEFT_OUT = 0.1


def _too_long(rows: Rows, task: Task) -> NDArray[np.bool_]:
    """Return a boolean mask of the rows that must be dropped because of their length."""
    if task.settings.long_rows == "drop":
        return rows.column("tokens_cut") > 0
    if task.settings.long_rows is None:
        return task.encoder.past_positions(rows)
    return np.zeros(len(rows), np.bool_)


def _positions(task: Task) -> int:
    return max(task.encoder.max_length, task.encoder.max_target_length)


def _remedy(rows: Rows, task: Task) -> str:
    if remedy := task.encoder.length_remedy():
        return remedy
    if task.encoder.past_positions(rows).any():
        ways = "split" if task.splits_rows else "cut"
        return f"The model has {_positions(task):,} positions. To learn a part of each, use --long_rows {ways}"
    flags = (
        "--max_length or --max_target_length" if task.encoder.longest_target() and task.generates else "--max_length"
    )
    return f"To keep them, raise {flags}" + (", or use --long_rows split" if task.splits_rows else "")


def require_enough_left(rows: Rows, split: str, task: Task) -> None:
    """Refuse a data source that would lose too many rows because they exceed the length limit.

    A source that would lose every row is always refused. A training source is also refused if more than a tenth of its
    rows would be dropped for exceeding the model's maximum length. Giving --long_rows turns this second check off.
    """
    too_long, name = _too_long(rows, task), rows.source.name
    unasked = int(task.encoder.past_positions(rows)[too_long].sum()) if "long_rows" not in task.settings.given else 0
    if unasked == len(rows) or (split == "train" and unasked > _MOST_LEFT_OUT * len(rows)):
        ways = "drop to leave them out"
        if task.settings.long_rows is None:
            ways += ", cut to learn their beginnings" + (", or split" if task.splits_rows else "")
        raise UserError(
            f"{unasked:,} of the {len(rows):,} rows of {name} are too long for the model's "
            f"{_positions(task):,} positions. Use a model with more, or give --long_rows {ways}."
        )
    has_items = rows.column("items") > 0
    if has_items.any() and too_long[has_items].all():
        raise UserError(f"--long_rows drop leaves out every row of {name}. {_remedy(rows, task)}.")


def within_length(rows: Rows, task: Task) -> Rows:
    """Return the rows without those that must be dropped as too long.

    Tell the user how many rows are dropped, and how many tokens truncation removes from the rows that stay.
    """
    cut, sizes = rows.column("tokens_cut"), rows.sizes().sum(axis=1)
    if not cut.any():
        return rows
    too_long, total, remedy = _too_long(rows, task), cut.sum() + sizes.sum(), _remedy(rows, task)
    if (is_cut := (cut > 0) & ~too_long).any():
        notify(f"Cutting loses {cut[is_cut].sum():,} of {total:,} tokens, in {rows.counted_at(is_cut)}. {remedy}.")
    if not too_long.any():
        return rows
    lost = (cut + sizes)[too_long].sum()
    notify(f"Leaving out {rows.counted_at(too_long)} as too long: {lost:,} of {total:,} tokens. {remedy}.")
    return replace(rows.select(np.flatnonzero(~too_long)), too_long=int(too_long.sum()))


def note_long_prompts(rows: Rows, task: Task) -> None:
    """Tell the user how many prompts are too long for text generation, and will therefore be truncated."""
    lengths = rows.column("prompt_size") + np.array([len(end or ()) for end in rows.values("prompt_end")])
    is_cut = rows.column("tokens_cut") > 0 if task.source.config.is_encoder_decoder else False
    if count := int(((lengths > task.generator.longest_whole_prompt) | is_cut).sum()):
        loss = "the first" if task.source.config.is_encoder_decoder else "the start and the end, in all"
        notify(
            f"Of {words.counted(count, 'long prompt')} in {rows.source.name}, the model reads {loss} "
            f"{task.generator.max_prompt_length:,} tokens."
        )
