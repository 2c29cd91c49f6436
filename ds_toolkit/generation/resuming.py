"""What a journal's texts depend on, and whether a later command may add to them."""

import json
import logging
from typing import Any

import xxhash

from ds_toolkit.checkpoints.released_defaults import released_defaults
from ds_toolkit.config.facts import Fact
from ds_toolkit.config.settings import Settings, flags_with
from ds_toolkit.data.rows import Rows
from ds_toolkit.engines.job import Job
from ds_toolkit.errors import UserError
from ds_toolkit.generation.journal import Journal
from ds_toolkit.generation.request import SHARED, Request
from ds_toolkit.models.identity import model_identity, released_identity
from ds_toolkit.models.source import open_model
from ds_toolkit.tasks.language_model import LanguageModelTask
from ds_toolkit.utils.text import json_line

logger = logging.getLogger(__name__)

_MODEL, _TOKENS, _ROWS, _COUNT, _SETTINGS = "the model", "the prompts", "the rows", "row count", "settings"
_VOCABULARY, _SEARCH_FILE, _COMMITS = "the vocabulary", "the content of --generation_config", "hub_commits"
# These matter only where the tokens differ, and then they tell why.
_EXPLAINING = (_TOKENS, _ROWS, _COUNT, _SETTINGS, _COMMITS)
_PROMPT_FLAGS = (*(name for name in flags_with(Fact.TOKENS | Fact.FORMAT) if name in SHARED), "max_length")
_RELEASED_NEW_TOKENS = 256
_ANOTHER = "choose another --output_file"


def settings_for(earlier: dict[str, Any], settings: Settings) -> Settings:
    """The settings with which an interrupted job goes on: those that it began with, where no flag gives others."""
    if not earlier:
        return settings
    if _SETTINGS in earlier:
        return settings.with_defaults(earlier[_SETTINGS] | {"hub_commits": earlier[_COMMITS]})
    source = open_model(settings)
    defaults, new_tokens = released_defaults(settings, source), _RELEASED_NEW_TOKENS
    if (limit := source.position_limit) and source.config.is_encoder_decoder:
        new_tokens = min(new_tokens, limit)
    elif limit:
        # Unlike training, `generate` read as much of a prompt as a decoder had positions for.
        defaults.pop("max_length", None)
        new_tokens = min(new_tokens, limit // 2)
    kept = {name: value for name, value in defaults.items() if name in _PROMPT_FLAGS}
    return settings.with_defaults(kept | {"generation_max_length": new_tokens})


def job_record(job: Job, request: Request, given: Settings) -> dict[str, Any]:
    """All that a job's texts depend on. `given` are the command's own settings, before any default was resolved."""
    settings, source, task = job.settings, job.source, job.task
    assert isinstance(task, LanguageModelTask)
    resolved = {name: getattr(settings, name) for name in _PROMPT_FLAGS}
    are_chats = {part.shape.is_chat for part in job.rows.each_source if part.shape.is_pair}
    if resolved["apply_chat_template"] is None and len(are_chats) == 1:
        resolved["apply_chat_template"] = are_chats.pop()
    search_file = task.generation_config and task.generation_config.to_diff_dict() | {"transformers_version": None}
    record = {
        "num_samples": request.num_samples,
        "unique": request.unique,
        **request.search,
        **{name: getattr(settings, name) for name in ("seed", "precision", "generation_config", "load_in_4bit")},
        **{name: getattr(settings, name) for name in ("max_pixels", "processor_kwargs")},
        "max_length": given.max_length,
        _MODEL: model_identity(source, with_tokenizer=True),
        _COMMITS: {source.name: source.revision} if source.revision else {},
        _VOCABULARY: source.tokenizer and _checksum(sorted(source.tokenizer.get_vocab().items())),
        _SEARCH_FILE: _checksum(search_file),
        _SETTINGS: resolved | {"generation_max_length": task.max_new_tokens},
        _TOKENS: job.rows.digest(),
        _ROWS: _records_checksum(job.rows),
        _COUNT: len(job.rows),
    }
    return dict(json.loads(json.dumps(record)))


def _checksum(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def _records_checksum(rows: Rows) -> str:
    """A checksum of the rows as they were read, and of any images. No tokenizer or template changes it."""
    digest = xxhash.xxh3_128(rows.sequences.images.checksums.tobytes() if len(rows.sequences.images) else b"")
    for record in rows.records():
        digest.update(json_line(record.fields).encode())
    return digest.hexdigest()


def take_up(journal: Journal, record: dict[str, Any], job: Job, request: Request) -> None:
    """Record a job in its locked journal, unless that holds the texts of another."""
    journal.catch_up()
    if earlier := journal.earlier_job():
        if _SETTINGS not in earlier:
            earlier = _upgraded(earlier, record, str(job.source.name))
        changed = [
            name for name in earlier | record if name not in _EXPLAINING and earlier.get(name) != record.get(name)
        ]
        has_other_tokens = earlier[_TOKENS] != record[_TOKENS]
        if has_other_tokens:
            flags = record[_SETTINGS]
            changed += [name for name, value in earlier[_SETTINGS].items() if flags.get(name, value) != value]
            is_edited = any(earlier.get(name, record[name]) != record[name] for name in (_ROWS, _COUNT))
            if is_edited or any(sample.row >= len(job.rows) for sample in journal.entries):
                changed.append(f"the rows of {job.rows.source.name}")
        if changed:
            raise UserError(
                f"{journal.folder} holds an interrupted job that differs in {', '.join(dict.fromkeys(changed))}. "
                f"Restore that to finish it, or {_ANOTHER}."
            )
        if has_other_tokens:
            _require_leave(journal, job.rows, knows_rows=_ROWS in earlier, is_allowed=request.allow_changes)
    journal.record_job(record)


def _upgraded(earlier: dict[str, Any], record: dict[str, Any], model: str) -> dict[str, Any]:
    """The record of a release up to ed0f5b4, as it would be written today. It has nothing of the rows but tokens."""
    unrecorded = {name: record[name] for name in (_VOCABULARY, _SEARCH_FILE, _SETTINGS)}
    is_same_model = earlier[_MODEL] == released_identity(model)
    return earlier | unrecorded | ({_MODEL: record[_MODEL]} if is_same_model else {})


def _require_leave(journal: Journal, rows: Rows, knows_rows: bool, is_allowed: bool) -> None:
    """Go on with prompts that give other tokens than before only if the user allows it."""
    if is_allowed:
        logger.info("The outputs so far are kept, and the other prompts are generated from today's tokens.")
        return
    name = rows.source.name
    if knows_rows:
        cause = f"{name} has the same rows, so they are encoded in another way now. To keep"
    else:
        cause = (
            f"An earlier release began it, so either {name} was edited, or an encoding has been corrected since. If it "
            "was edited, restore it. If not, to keep"
        )
    raise UserError(
        f"{journal.folder} holds an interrupted job whose prompts gave other tokens. {cause} the outputs so far and "
        f"generate the rest, add --allow_changes. To start anew, {_ANOTHER}."
    )
