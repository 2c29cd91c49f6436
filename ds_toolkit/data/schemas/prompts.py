"""Rows that are a prompt to sample from, with columns for whatever judges the samples."""

import json
import unicodedata
from dataclasses import replace
from typing import Any

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import Chat, Pair, Prompted, RowSchema, as_prompt
from ds_toolkit.data.fields import Fields, by_plain_name, is_blank, plain_name
from ds_toolkit.data.names import ANSWERS, ANY_SIDE, ASKED
from ds_toolkit.data.records import columns_of, require_column
from ds_toolkit.data.schemas.chats import tools_in
from ds_toolkit.data.schemas.generative import recognise
from ds_toolkit.errors import UserError


def prompt_shape(fields: Fields, settings: Settings, source: str) -> RowSchema:
    """The shape of a source whose rows have a prompt, as text or as turns, and any other columns."""
    columns, found = by_plain_name(fields), columns_of(source, fields)
    answer = next((name for name in ANSWERS if name in columns), None)
    if settings.target_column:
        require_column(answer := plain_name(settings.target_column), "--target_column", columns, found)
    named = settings.source_column or next((name for name in ASKED if name in columns), None)
    if not named:
        raise UserError(f"{found}, and none is known to be a prompt. Name that with --source_column.")
    require_column(plain_name(named), "--source_column", columns, found)
    # Answers are the reward functions' business, and may be of any type.
    hidden = {*ANSWERS, *ANY_SIDE, answer, *(name for name in ASKED if name != "input")} - {plain_name(named)}
    visible = {name: value for name, value in columns.items() if name not in hidden}
    is_bare = named in ("instruction", "input_ids", "text")
    shape = recognise(
        visible, replace(settings, source_column=None if is_bare else named, target_column=None), source, False
    )
    is_stored_as_turns = shape.is_chat and not shape.is_pair

    def build(row: Fields) -> Prompted:
        plain = by_plain_name(row)
        prompt = as_prompt(whole := shape.build(plain))
        wanted = plain.get(answer) if answer else None
        if answer is None and isinstance(whole, Chat) and prompt is not whole:
            wanted = whole.messages[-1]["content"]
        shown: Any = prompt.source if isinstance(prompt, Pair) else plain[plain_name(named)]
        turns = prompt.messages if isinstance(prompt, Chat) else None
        if turns:
            shown = turns if is_stored_as_turns else turns[-1]["content"]
        record = {"prompt": shown, "turns": turns, "answer": None if is_blank(wanted) else wanted, "columns": row}
        if isinstance(prompt, Chat):
            # A text that the template makes a chat has its row's tools too.
            prompt = replace(prompt, tools=tools_in(plain))
        return Prompted(prompt, json.dumps(record, default=str))

    description = shape.description + f", answers in {answer}" * bool(answer)
    return replace(shape, description=description, build=build, columns=tuple(columns), takes_stored_names=True)


def is_continued(record: Fields) -> bool:
    """Whether a record's prompt is text that the model goes on from as it stands, with no line break after it."""
    columns = by_plain_name(record["columns"])
    texts = (unicodedata.normalize("NFC", str(columns[name])) for name in ("prompt", "text") if name in columns)
    return not record["turns"] and record["prompt"] in texts


def is_tokenised(shape: RowSchema) -> bool:
    """Whether the prompts of a `prompt_shape` are given as tokens."""
    return shape.description.partition(",")[0] == "tokenised"
