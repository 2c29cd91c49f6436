"""Recognises the columns of data for speech recognition: an audio clip, its transcript, and perhaps its language."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ds_toolkit.config.groups import DataSettings
from ds_toolkit.data.audio import cached_samples
from ds_toolkit.data.examples import Pair, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, is_blank, plain_name, text_in
from ds_toolkit.data.media import path_of
from ds_toolkit.data.names import CLIPS, TRANSCRIPTS
from ds_toolkit.data.records import columns_of, require_column
from ds_toolkit.errors import UserError

LANGUAGE = "language"


@dataclass(frozen=True)
class Spoken(Pair):
    """An audio clip and its transcript. `source` is empty, and `target` is None if there is no transcript."""

    path: str = ""
    language: str | None = None


def spoken_schema(fields: Fields, settings: DataSettings, source: str, split: str, folder: Path | None) -> RowSchema:
    """Return the schema of a file of clips. Their paths start from `folder`, or else from the file's own folder."""
    columns, found = by_plain_name(fields), columns_of(source, fields)
    clip = plain_name(settings.source_column or next((name for name in CLIPS if name in columns), ""))
    if not clip and split == "test" and len(columns) == 1:
        # A plain list of paths.
        (clip,) = columns
    text = plain_name(
        settings.target_column or next((name for name in TRANSCRIPTS if name in columns.keys() - {clip}), "")
    )
    if not clip or not (text or split == "test"):
        raise UserError(
            f"{found}, and speech recognition needs a clip and its transcript. Name them with --source_column and "
            "--target_column."
        )
    require_column(clip, "--source_column", columns, found)
    if split != "test":
        require_column(text, "--target_column", columns, found)
    language = LANGUAGE if LANGUAGE in columns else None

    def build(folder: Path, fields: Fields) -> Spoken:
        value = fields.get(clip)
        if is_blank(value):
            raise BadRowError(f"{clip!r} names no audio file. Fill it in, or remove the row")
        if isinstance(value, dict) and "array" in value:
            value = cached_samples(value["array"], value.get("sampling_rate"))
        path = path_of(value, folder, "clip")
        is_unknown = split == "test" and is_blank(fields.get(text))
        spoken_in = None if is_blank(fields.get(LANGUAGE)) else str(fields[LANGUAGE])
        return Spoken("", None if is_unknown else text_in(fields, text).strip(), path=path, language=spoken_in)

    def in_folder(own: Path) -> RowSchema:
        description = ", ".join(filter(None, (clip, language))) + (f" -> {text}" if text in columns else "")
        start = folder or own
        return RowSchema(
            description, partial(build, start), (clip, text, language), folder=str(start), in_folder=in_folder
        )

    return in_folder(Path.cwd())
