"""From the flags that name data to each split's rows, with a notice of whatever is left unlearnt."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.builders.images import shape_for
from ds_toolkit.config.settings import Settings, listed
from ds_toolkit.data.cache import Skipped
from ds_toolkit.data.examples import Example
from ds_toolkit.data.fields import plain_name
from ds_toolkit.data.readers import dataset_sources, file_source, folder_sources
from ds_toolkit.data.records import Reading, Source
from ds_toolkit.data.rows import Row, Rows, load_rows
from ds_toolkit.data.steps import drawn_order
from ds_toolkit.errors import UserError
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.language_model import LanguageModelTask
from ds_toolkit.tasks.prompt_format import PromptFormat
from ds_toolkit.tasks.text import TextTask
from ds_toolkit.tasks.text_metrics import require_metrics
from ds_toolkit.utils import hardware, notices, words
from ds_toolkit.utils.text import first_few

logger = logging.getLogger(__name__)

# By split, a source for each name that its flag gives.
Sources = Mapping[str, Sequence[Source]]
_BLOCK_LENGTH, _MOST_WORKERS = 1024, 16


def reading_for(settings: Settings, model: ModelSource) -> Reading:
    reading = Reading.of(settings)
    block_length = settings.max_length or min(model.position_limit or _BLOCK_LENGTH, _BLOCK_LENGTH)
    remembered = () if settings.do_train else PromptFormat.stored_in(model).columns.values()
    return replace(reading, block_length=block_length, columns=reading.columns | {*map(plain_name, remembered)})


def find_sources(settings: Settings, model: ModelSource) -> Sources:
    reading, found = reading_for(settings, model), {}
    if settings.dataset_name:
        splits = {"train": settings.dataset_train_split, "validation": settings.dataset_test_split}
        named = {ours: theirs for ours, theirs in splits.items() if theirs}
        found = dataset_sources(settings.dataset_name, settings.dataset_config_name, reading, named)
    if settings.data_dir:
        found = folder_sources(settings.data_dir, reading)
    sources = {split: [source] for split, source in found.items()}
    for split in ("train", "validation", "test"):
        if names := listed(getattr(settings, f"{split}_file")):
            sources[split] = [file_source(name, f"--{split}_file", reading, split) for name in names]
    if settings.validation_split and (unused := sources.pop("validation", None)):
        logger.info(f"--validation_split takes the place of {unused[0].name}.")
    return sources


def load_splits(sources: Sources, task: TextTask) -> dict[str, Rows]:
    """Tokenise each split, and hold validation rows out of the training rows if the settings say so."""
    rows = {split: _tokenised(each, split, task) for split, each in sources.items()}
    if "train" in rows and task.settings.validation_split:
        # Before any row is left out for its length, so that the choice depends on the seed alone.
        rows["train"], rows["validation"] = _hold_out(rows["train"], task.settings)
    for split, each in rows.items():
        task.review(each, split)
    return {split: _usable(each, split, task) for split, each in rows.items()}


def splits_as_first_released(sources: Sources, task: TextTask, state: Mapping[str, Any]) -> dict[str, Rows] | None:
    """The splits in the first release's encoding of chats, if a checkpoint with this state was trained on those."""
    if state.get("chat_encoding", 1) > 1 or "train" not in sources:
        return None
    current, task.chat_encoding, found = task.chat_encoding, 1, None
    # Where these are not the checkpoint's rows, today's encoding gives its own notices and refusals.
    with notices.held() as said, suppress(UserError):
        rows = load_splits(sources, task)
        if rows["train"].shape.is_chat and rows["train"].digest() == state["run"]["rows"]:
            found = rows
    task.chat_encoding = 1 if found else current
    for notice in (*said, "Chats are encoded as the earlier release that began this run did.") if found else ():
        logger.info(notice)
    return found


def _tokenised(sources: Sequence[Source], split: str, task: TextTask) -> Rows:
    settings = task.settings
    limits = {"train": settings.max_train_samples, "validation": settings.max_eval_samples}
    weights = settings.train_weights if split == "train" and settings.train_weights else [1.0] * len(sources)
    if len(weights) != len(sources):
        raise UserError(
            f"--train_weights has {words.counted(len(weights), 'number')} for {words.counted(len(sources), 'source')}. "
            "Give one for each --train_file."
        )

    def encode(example: Example) -> list[Row]:
        # A test record gets one prediction.
        return [task.encode(example)] if split == "test" else task.encode_all(example)

    load = partial(
        load_rows,
        recognise=partial(shape_for, task, split),
        encode=encode,
        encoder_identity=lambda: (task.identity(), split == "test"),
        limit=limits.get(split, settings.max_predict_samples),
        workers=settings.preprocessing_num_workers or min(hardware.usable_cores(), _MOST_WORKERS),
    )
    pairs = zip(sources, weights, strict=True)
    rows = Rows.joined([replace(part, passes=weight) for source, weight in pairs for part in load(source).each_source])
    note_skipped(rows)
    return rows


def _hold_out(rows: Rows, settings: Settings) -> tuple[Rows, Rows]:
    """Draw records for validation. The rows that were made from one record stay together."""
    starts = [np.diff(part.column("number"), prepend=-1) > 0 for part in rows.each_source]
    record_of = np.concatenate(starts).cumsum() - 1
    total, wanted = int(record_of[-1]) + 1, settings.validation_split
    count = max(1, round(wanted * total if wanted < 1 else wanted))
    if count >= total:
        raise UserError(f"--validation_split would hold out {count:,} of {words.counted(total, 'row')}. Lower it.")
    is_held = np.isin(record_of, drawn_order(total, settings.row_seed, "validation")[:count])
    held = []
    for part in rows.select(np.flatnonzero(is_held)).each_source:
        source = replace(part.source, name=f"{part.source.name} (held out)")
        first = part.select(np.arange(len(part))[: settings.max_eval_samples])
        held.append(replace(first, source=source, passes=1.0, skipped=Skipped()))
    return rows.select(np.flatnonzero(~is_held)), Rows.joined(held)


def _usable(rows: Rows, split: str, task: TextTask) -> Rows:
    is_generated = split == "test" or (split == "validation" and task.settings.predict_with_generate)
    if is_generated and isinstance(task, LanguageModelTask):
        if any(reference is not None for reference in rows.values("reference")):
            require_metrics()
        note_long_prompts(rows, task, "--generation_max_length")
    if split == "test":
        return rows
    # A training source must have something to learn. A few held-out rows of one source need not.
    for required in rows.each_source if split == "train" else (rows,):
        _require_items(required, task)
    parts = [_with_items(kept, split, task) for part in rows.each_source if len(kept := _within_length(part, task))]
    for part in parts if split == "train" else ():
        for remark, chosen in part.remarks().items():
            logger.info(remark.replace("{rows}", _counted_at(part, chosen)))
    return Rows.joined(parts)


def _counted_at(rows: Rows, chosen: NDArray[np.bool_], which: str = "") -> str:
    """Count the records that these rows were made from, and name the first few."""
    indices = np.flatnonzero(chosen)
    firsts = indices[np.unique(rows.column("number")[indices], return_index=True)[1]]
    places = first_few(rows.table[firsts[:4].tolist()]["place"], 3, "; ")
    return f"{words.counted(len(firsts), 'row')} of {rows.source.name}{which} ({places})"


def _for_long_rows(task: TextTask) -> str:
    flags = "--max_length" + " or --max_target_length" * bool(task.longest_target() and task.generates)
    return f"To keep them, raise {flags}" + ", or use --long_rows split" * task.splits_rows


def _why_empty(rows: Rows, task: TextTask) -> str:
    return task.why_unlearnt(is_cut=bool(rows.column("tokens_cut")[rows.column("items") == 0].any()))


def _require_items(rows: Rows, task: TextTask) -> None:
    has_items = rows.column("items") > 0
    if not has_items.any():
        raise UserError(f"No row of {rows.source.name} has anything left to learn: {_why_empty(rows, task)}")
    if task.settings.long_rows == "drop" and rows.column("tokens_cut")[has_items].all():
        raise UserError(f"--long_rows drop leaves out every row of {rows.source.name}. {_for_long_rows(task)}.")


def _within_length(rows: Rows, task: TextTask) -> Rows:
    """Apply --long_rows drop, or count what cutting loses."""
    cut = rows.column("tokens_cut")
    if not cut.any():
        return rows
    remedy = _for_long_rows(task)
    lost, total = cut.sum(), cut.sum() + rows.sizes().sum()
    if task.settings.long_rows != "drop":
        logger.info(f"Cutting loses {lost:,} of {total:,} tokens, in {_counted_at(rows, cut > 0)}. {remedy}.")
        return rows
    lost += rows.sizes()[cut > 0].sum()
    logger.info(f"Leaving out {_counted_at(rows, cut > 0)} as too long: {lost:,} of {total:,} tokens. {remedy}.")
    return rows.select(np.flatnonzero(cut == 0))


def _with_items(rows: Rows, split: str, task: TextTask) -> Rows:
    """Leave out the training rows that add nothing to the loss."""
    is_empty = rows.column("items") == 0
    if not is_empty.any():
        return rows
    effect = "Leaving out" if split == "train" else "The validation loss passes over"
    logger.info(f"{effect} {_counted_at(rows, is_empty, ' with nothing left to learn')}: {_why_empty(rows, task)}")
    return rows.select(np.flatnonzero(~is_empty)) if split == "train" else rows


def note_skipped(rows: Rows) -> None:
    for part in rows.each_source:
        if count := part.skipped.count:
            first = "".join(f"\n  {problem}." for problem in part.skipped.problems)
            name = part.source.name
            logger.info(f"Skipped {words.counted(count, 'bad row')} of {name}{', first of all' * (count > 3)}:{first}")


def note_long_prompts(rows: Rows, task: LanguageModelTask, flag: str) -> None:
    if long := int((rows.column("prompt_size") > task.max_prompt_length).sum()):
        logger.info(
            f"Generation reads only the last {task.max_prompt_length} tokens of {words.counted(long, 'prompt')} in "
            f"{rows.source.name}, to leave room for the answer. Lower {flag} to read more."
        )
