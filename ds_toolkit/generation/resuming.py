"""Check that a resumed `generate` job is the same job as the interrupted one.

A job keeps its finished texts in a folder, called the journal. Everything that those texts depend on is recorded there
too, and is compared when the job resumes.
"""

import json
from typing import Any

import xxhash

from ds_toolkit.checkpoints.data_record import data_settings
from ds_toolkit.checkpoints.released_defaults import released_defaults
from ds_toolkit.config.settings import FLAGS, Settings
from ds_toolkit.data.rows import Rows
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.generation.journal import Journal
from ds_toolkit.generation.request import Request
from ds_toolkit.generation.sampling import Sample
from ds_toolkit.models.identity import model_identity, released_identity
from ds_toolkit.models.source import open_model
from ds_toolkit.tokenize.chat_template import writes_date
from ds_toolkit.train.job import Job
from ds_toolkit.utils import words
from ds_toolkit.utils.notices import notify

# The keys of a journal's record that are not flags. They are worded so that an error message can quote them.
_MODEL, _VOCABULARY, _SEARCH_FILE = "the model", "the vocabulary", "the content of --generation_config"
_TOKENS, _ROWS, _NEW_TOKENS = "the prompts", "the rows", "the limit on new tokens"
_SETTINGS, _COMMITS = "settings", "hub_commits"
_RELEASED_NEW_TOKENS = 256


def settings_for(journal: Journal, settings: Settings, world: World) -> Settings:
    """Return the settings with which to resume an interrupted `generate` job, or `settings` if there is no such job.

    Flags that are missing from the current command line get the values that they had in the interrupted job.
    """
    if not (earlier := world.on_main(journal.earlier_job)):
        return settings
    if _SETTINGS in earlier:
        recorded = {name: value for name, value in earlier[_SETTINGS].items() if name in FLAGS}
        return settings.with_defaults(recorded | {"hub_commits": earlier[_COMMITS]})
    source = open_model(settings)
    defaults, limit = released_defaults(settings, source), source.position_limit
    if not source.config.is_encoder_decoder:
        defaults["generation_max_length"] = min(_RELEASED_NEW_TOKENS, limit // 2) if limit else _RELEASED_NEW_TOKENS
    if writes_date(source.tokenizer):
        defaults["template_date"] = world.on_main(journal.date_recorded).isoformat()
    return settings.with_defaults(defaults)


def job_record(job: Job, request: Request, given: Settings) -> dict[str, Any]:
    """Return a JSON description of everything that a `generate` job's texts depend on, to compare when it resumes.

    `given` has the settings as the user gave them, before defaults were filled in.
    """
    settings, source, task, rows = job.settings, job.source, job.task, job.rows
    images = rows.sequences.images.checksums.tolist() if len(rows.sequences.images) else []
    search_file = task.generator.generation_config and task.generator.generation_config.to_diff_dict() | {
        "transformers_version": None
    }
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
        _NEW_TOKENS: task.generator.max_new_tokens,
        _SETTINGS: data_settings(settings) | {"generation_max_length": settings.generation_max_length},
        _TOKENS: rows.digest(),
        _ROWS: _checksum([rows.raw_digest(), images]),
    }
    return dict(json.loads(json.dumps(record)))


def _checksum(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def start_or_resume(journal: Journal, record: dict[str, Any], job: Job, request: Request) -> None:
    """Store this job's description (`record`) in the folder of finished texts (`journal`), which must be locked.

    If the folder holds an interrupted job whose description differs, raise a `UserError` instead.
    """
    journal.catch_up()
    if earlier := journal.earlier_job():
        is_released = _SETTINGS not in earlier
        if is_released:
            earlier = _upgraded(earlier, record, str(job.source.name))
        if changed := _changes(earlier, record, journal, job.rows):
            raise UserError(
                f"{journal.folder} holds an interrupted job that differs in {', '.join(changed)}. Restore that to "
                "finish it, or choose another --output_file."
            )
        if earlier[_TOKENS] != record[_TOKENS]:
            _require_allow_changes(journal, _why_other_tokens(job.rows, is_released), request)
        elif is_released and (count := _prompts_to_shorten(journal, job, request)):
            cause = f"The release that began it would have shortened {words.counted(count, 'prompt')} in another way"
            _require_allow_changes(journal, cause, request)
    journal.record_job(record)


def _upgraded(earlier: dict[str, Any], record: dict[str, Any], model: str) -> dict[str, Any]:
    """Convert `earlier`, the stored description of an interrupted job, from the old format to the current format.

    Releases up to commit ed0f5b4 wrote the old format, which lacks some keys. The missing keys are copied from
    `record`, the current job's description, so that they do not look like differences between the two jobs.
    """
    unrecorded = {name: record[name] for name in (_VOCABULARY, _SEARCH_FILE, _NEW_TOKENS, _SETTINGS, _ROWS)}
    is_same_model = earlier[_MODEL] == released_identity(model)
    return earlier | unrecorded | ({_MODEL: record[_MODEL]} if is_same_model else {})


def _changes(earlier: dict[str, Any], record: dict[str, Any], journal: Journal, rows: Rows) -> list[str]:
    """List what differs between this job and the interrupted job, such as the model or the seed.

    Any listed difference prevents resuming, even with --allow_changes.
    """
    names = [name for name in earlier | record if name not in (_TOKENS, _ROWS, _SETTINGS, _COMMITS)]
    changed = [name for name in names if earlier.get(name) != record.get(name)]
    if earlier[_TOKENS] != record[_TOKENS]:
        flags = record[_SETTINGS]
        changed += [name for name, value in earlier[_SETTINGS].items() if flags.get(name, value) != value]
        if earlier[_ROWS] != record[_ROWS] or any(sample.row >= len(rows) for sample in journal.entries):
            changed.append(f"the rows of {rows.source.name}")
    return list(dict.fromkeys(changed))


def _why_other_tokens(rows: Rows, is_released: bool) -> str:
    if not is_released:
        return f"{rows.source.name} has the same rows, so they are encoded in another way now"
    return (
        f"An earlier release began it, so either {rows.source.name} was edited, or an encoding has been corrected "
        "since. If it was edited, restore it and do not go on"
    )


def _prompts_to_shorten(journal: Journal, job: Job, request: Request) -> int:
    """Count the prompts that exceed the length limit and whose outputs are not all generated yet.

    The count matters when resuming a job that an old release (up to commit ed0f5b4) started. An old release kept only
    the end of a long prompt, and the current release shortens the prompt differently. The finished job would therefore
    mix the two methods.
    """
    is_long = job.rows.column("prompt_size") > job.task.generator.max_prompt_length
    draws = range(request.num_samples)
    return sum(any(Sample(row, draw) not in journal.entries for draw in draws) for row in is_long.nonzero()[0].tolist())


def _require_allow_changes(journal: Journal, cause: str, request: Request) -> None:
    """Refuse to resume a job whose prompts are now tokenised differently, unless --allow_changes is given."""
    if not request.allow_changes:
        raise UserError(
            f"{journal.folder} holds an interrupted job whose prompts gave other tokens. {cause}. To keep the outputs "
            "so far and generate the rest, add --allow_changes. To start anew, choose another --output_file."
        )
    notify("The outputs so far are kept, and the other prompts are generated from today's tokens.")
