"""Load and tokenise each split's rows, and report the rows and tokens that training will not use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ds_toolkit.config.settings import Settings, listed
from ds_toolkit.data.examples import Example
from ds_toolkit.data.fields import plain_name
from ds_toolkit.data.records import Reading, Source
from ds_toolkit.data.rows import Row, Rows, load_rows
from ds_toolkit.data.shuffle import sampled, seeded_permutation
from ds_toolkit.data.sources.readers import dataset_sources, file_source, folder_sources
from ds_toolkit.data.workers import Skipped
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.metrics.text import require_metrics
from ds_toolkit.models.source import ModelSource
from ds_toolkit.setup.images import schema_for
from ds_toolkit.setup.long_rows import note_long_prompts, require_enough_left, within_length
from ds_toolkit.tasks.task import Task
from ds_toolkit.tokenize.delimiters import LITERAL_CONTROL_TOKEN
from ds_toolkit.tokenize.lost_characters import Alphabet, note_lost_characters, refuse_unknown_tokens
from ds_toolkit.tokenize.prompt_format import PromptFormat
from ds_toolkit.utils import hardware, words
from ds_toolkit.utils.notices import notify

# For each split, one source for each file, folder or dataset that its flag names.
Sources = Mapping[str, Sequence[Source]]
_BLOCK_LENGTH, _MOST_WORKERS = 1024, 16


def reading_for(settings: Settings, model: ModelSource) -> Reading:
    """Return the options for parsing data files, such as the text encoding and the column names to expect.

    The options come from the flags, and from the prompt format that an earlier run saved with the model.
    """
    stored = PromptFormat.stored_in(model)
    reading = Reading.of(settings.with_defaults(stored.flags))
    block_length = settings.max_length or min(model.position_limit or _BLOCK_LENGTH, _BLOCK_LENGTH)
    remembered = {*map(plain_name, [*stored.columns.values(), *model.stored_inputs.columns])}
    return replace(reading, block_length=block_length, columns=reading.columns | remembered)


def find_sources(settings: Settings, model: ModelSource) -> Sources:
    """Return each split's data sources: the files, folders or datasets that the flags name.

    A flag such as --validation_file overrides the same split of --dataset_name or --data_dir. Under --streaming, the
    training files are left out: see `setup.streaming`.
    """
    reading, found = reading_for(settings, model), {}
    if settings.dataset_name:
        splits = {"train": settings.dataset_train_split, "validation": settings.dataset_test_split}
        named = {ours: theirs for ours, theirs in splits.items() if theirs}
        found = dataset_sources(settings.dataset_name, settings.dataset_config_name, reading, named)
    if settings.data_dir:
        found = folder_sources(settings.data_dir, reading)
    sources = {split: [source] for split, source in found.items()}
    for split in ("validation", "test") if settings.streaming else ("train", "validation", "test"):
        if names := listed(getattr(settings, f"{split}_file")):
            sources[split] = [file_source(name, f"--{split}_file", reading, split) for name in names]
    if settings.validation_split and (unused := sources.pop("validation", None)):
        notify(f"--validation_split takes the place of {unused[0].name}.")
    return sources


def load_splits(sources: Sources, task: Task, resumes: bool = False, world: World | None = None) -> dict[str, Rows]:
    """Tokenise the rows of each split, and apply --validation_split.

    The data is refused if tokenising loses too much of it, for example because many rows are too long. `resumes` says
    that the run continues from a checkpoint. The check is then skipped, because the run has already trained on this
    data. If `world` is given, all its ranks must call this together, and they share the tokenising.
    """
    rows = {split: _tokenised(parts, split, task, world) for split, parts in sources.items()}
    if "train" in rows and task.settings.validation_split:
        # This comes before long rows are dropped, so that the held-out rows depend on the seed alone.
        rows["train"], rows["validation"] = _hold_out(rows["train"], task)
    for split, split_rows in rows.items():
        task.encoder.review(split_rows, split)
        if split != "test" and not resumes:
            _require_enough_kept(split_rows, split, task)
    rows = {split: _usable(split_rows, split, task) for split, split_rows in rows.items()}
    for split, split_rows in rows.items():
        task.predictor.review(split_rows, split)
    return rows


def _tokenised(sources: Sequence[Source], split: str, task: Task, world: World | None) -> Rows:
    settings = task.settings
    limits = {"train": settings.max_train_samples, "validation": settings.max_eval_samples}
    weights = settings.train_weights if split == "train" and settings.train_weights else [1.0] * len(sources)
    if len(weights) != len(sources):
        raise UserError(
            f"--train_weights has {words.counted(len(weights), 'number')} for {words.counted(len(sources), 'source')}. "
            "Give one for each --train_file."
        )

    limit = limits.get(split, settings.max_predict_samples)
    if limit and settings.sample_rows == "random":
        sources = [sampled(source, limit, settings.row_seed) for source in sources]

    load = partial(
        load_rows,
        recognise=partial(schema_for, task, split),
        encode=encoder_for(task, split),
        encoder_identity=lambda: (task.token_cache_key(), split == "test"),
        limit=limit,
        workers=worker_count(settings),
        world=world,
    )
    parts = []
    for source, weight in zip(sources, weights, strict=True):
        loaded = load(source).each_source
        records = sum(len(np.unique(part.column("number"))) + part.skipped.count for part in loaded) if limit else 0
        parts += [replace(part, passes=weight, taken=_taken(settings, limit, records)) for part in loaded]
    rows = Rows.joined(parts)
    note_skipped(rows)
    return rows


def encoder_for(task: Task, split: str) -> Callable[[Example], list[Row]]:
    """Return the function that tokenises one example of a split."""
    alphabet = alphabet_of(task)

    def encode(example: Example) -> list[Row]:
        # A test record gets one prediction, so it is never split into several rows.
        rows = [task.encoder.encode(example)] if split == "test" else task.encoder.encode_all(example)
        return alphabet.marked(rows, example) if alphabet else rows

    return encode


def worker_count(settings: Settings) -> int:
    """Return how many processes tokenise on one machine."""
    return settings.preprocessing_num_workers or min(hardware.usable_cores(), _MOST_WORKERS)


def alphabet_of(task: Task) -> Alphabet | None:
    return Alphabet(task.encoder.tokenizer) if task.source.tokenizer is not None else None


def _taken(settings: Settings, limit: int | None, records: int) -> str | None:
    """Describe the rows that a flag such as --max_train_samples has selected, for example as "a sample of 100".

    `limit` is the flag's value, and `records` is the number of examples in the data. Return None if the flag is unset,
    or if the data has fewer examples than the limit.
    """
    if limit is None or records < limit:
        return None
    if settings.sample_rows == "random":
        return f"a sample of {limit:,}"
    return f"the first {limit:,} (for a sample, add --sample_rows random)"


def _hold_out(rows: Rows, task: Task) -> tuple[Rows, Rows]:
    """Split the rows at random, and return the training rows and the validation rows.

    If a long document was split into several rows, all of those rows go to the same side. So do the rows that
    the task groups, such as a reranker's pairs with one query.
    """
    settings, groups = task.settings, task.encoder.groups_of(rows)
    starts = [np.diff(part.column("number"), prepend=-1) > 0 for part in rows.each_source]
    record_of = np.concatenate(starts).cumsum() - 1 if groups is None else np.unique(groups, return_inverse=True)[1]
    total, size = int(record_of.max()) + 1, settings.validation_split
    count = max(1, round(size * total if size < 1 else size))
    if count >= total:
        raise UserError(f"--validation_split would hold out {count:,} of {words.counted(total, 'row')}. Lower it.")
    is_held = np.isin(record_of, seeded_permutation(total, settings.row_seed, "validation")[:count])
    held = []
    for part in rows.select(np.flatnonzero(is_held)).each_source:
        source = replace(part.source, name=f"{part.source.name} (held out)")
        is_drawn, limit = settings.sample_rows == "random", settings.max_eval_samples
        order = seeded_permutation(len(part), settings.row_seed, "sample") if is_drawn else np.arange(len(part))
        chosen, taken = part.select(np.sort(order[:limit])), _taken(settings, limit, len(part))
        held.append(replace(chosen, source=source, passes=1.0, skipped=Skipped(), taken=taken))
    return rows.select(np.flatnonzero(~is_held)), Rows.joined(held)


def _require_enough_kept(rows: Rows, split: str, task: Task) -> None:
    # Each training source is checked separately. Validation sources are checked together, since one may be tiny.
    for part in rows.each_source if split == "train" else (rows,):
        require_enough_left(part, split, task)
        if split == "train":
            refuse_unknown_tokens(part)


def _usable(rows: Rows, split: str, task: Task) -> Rows:
    """Return a split's rows without those that training cannot use, and tell the user what was lost or changed.

    Overlong rows are dropped from the training and validation splits. Rows that add nothing to the loss are dropped
    from the training split.
    """
    if split != "test":
        for part in rows.each_source if split == "train" else (rows,):
            if not part.column("items").any():
                raise UserError(f"No row of {part.source.name} has anything left to learn: {_why_empty(part, task)}")
        kept = [within_length(part, task) for part in rows.each_source]
        rows = Rows.joined([with_items(part, split, task) for part in kept if len(part)])
    for part in rows.each_source:
        note_remarks(part, split)
    is_generated = split == "test" or (split == "validation" and task.settings.predict_with_generate)
    if is_generated and task.generates:
        has_reference = np.array([reference is not None for reference in rows.values("reference")])
        if has_reference.any():
            require_metrics()
            task.generator.make_room_for_answers(
                int((rows.sizes().sum(axis=1) - rows.column("prompt_size"))[has_reference].max())
            )
        note_long_prompts(rows, task)
    return rows


def note_remarks(rows: Rows, split: str) -> None:
    """Show the user the warnings that tokenising attached to rows, such as that a row was changed.

    Training rows get all warnings. Validation and test rows get only two: that a text contains a special token such as
    the end token, and that the tokenizer loses characters. The other warnings matter only for training.
    """
    for remark, chosen in rows.remarks().items():
        if split == "train" or remark == LITERAL_CONTROL_TOKEN:
            notify(remark.replace("{rows}", rows.counted_at(chosen)))
    note_lost_characters(rows)


def _why_empty(rows: Rows, task: Task) -> str:
    return task.encoder.why_unlearnt(is_cut=bool(rows.column("tokens_cut")[rows.column("items") == 0].any()))


def with_items(rows: Rows, split: str, task: Task) -> Rows:
    """Leave out the training rows that add nothing to the loss."""
    is_empty = rows.column("items") == 0
    if not is_empty.any():
        return rows
    effect = "Leaving out" if split == "train" else "The validation loss passes over"
    notify(f"{effect} {rows.counted_at(is_empty, ' with nothing left to learn')}: {_why_empty(rows, task)}")
    return rows.select(np.flatnonzero(~is_empty)) if split == "train" else rows


def note_skipped(rows: Rows) -> None:
    for part in rows.each_source:
        if count := part.skipped.count:
            first = "".join(f"\n  {problem}." for problem in part.skipped.problems)
            notify(
                f"Skipped {words.counted(count, 'bad row')} of {part.source.name}"
                f"{', first of all' if count > 3 else ''}:{first}"
            )
