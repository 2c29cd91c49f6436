"""Recognises the columns of GRPO data: a prompt to sample from, and further columns for the reward functions."""

import json
import unicodedata
from dataclasses import replace
from typing import Any

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import Chat, Pair, Prompted, RowSchema, as_prompt
from ds_toolkit.data.fields import Fields, by_plain_name, is_blank, plain_name
from ds_toolkit.data.names import ANSWERS, ANY_SIDE, SAMPLING_PROMPTS
from ds_toolkit.data.records import columns_of, require_column
from ds_toolkit.data.schemas.chats import tools_in
from ds_toolkit.data.schemas.generative import recognise
from ds_toolkit.errors import UserError


def prompt_schema(fields: Fields, settings: Settings, source: str) -> RowSchema:
    """Return the `RowSchema` for GRPO data. Each row has a prompt, as text or as chat turns, and any other columns."""
    columns, found = by_plain_name(fields), columns_of(source, fields)
    answer = next((name for name in ANSWERS if name in columns), None)
    if settings.target_column:
        require_column(answer := plain_name(settings.target_column), "--target_column", columns, found)
    prompt_column = settings.source_column or next((name for name in SAMPLING_PROMPTS if name in columns), None)
    if not prompt_column:
        raise UserError(f"{found}, and none is known to be a prompt. Name that with --source_column.")
    require_column(plain_name(prompt_column), "--source_column", columns, found)
    # Hide the answer columns from `recognise`. Only reward functions read them, and they may have any type.
    hidden = {*ANSWERS, *ANY_SIDE, answer, *(name for name in SAMPLING_PROMPTS if name != "input")} - {
        plain_name(prompt_column)
    }
    visible = {name: value for name, value in columns.items() if name not in hidden}
    is_bare = prompt_column in ("instruction", "input_ids", "text")
    schema = recognise(
        visible, replace(settings, source_column=None if is_bare else prompt_column, target_column=None), source, False
    )
    is_stored_as_turns = schema.is_chat and not schema.is_pair

    def build(row: Fields) -> Prompted:
        plain = by_plain_name(row)
        prompt = as_prompt(whole := schema.build(plain))
        reference = plain.get(answer) if answer else None
        if answer is None and isinstance(whole, Chat) and prompt is not whole:
            reference = whole.messages[-1]["content"]
        shown: Any = prompt.source if isinstance(prompt, Pair) else plain[plain_name(prompt_column)]
        turns = prompt.messages if isinstance(prompt, Chat) else None
        if turns:
            shown = turns if is_stored_as_turns else turns[-1]["content"]
        record = {"prompt": shown, "turns": turns, "answer": None if is_blank(reference) else reference, "columns": row}
        if isinstance(prompt, Chat):
            # A text prompt that was turned into a chat gets the tools of its row too.
            prompt = replace(prompt, tools=tools_in(plain))
        return Prompted(prompt, json.dumps(record, default=str))

    description = f"{schema.description}, answers in {answer}" if answer else schema.description
    return replace(schema, description=description, build=build, columns=tuple(columns), takes_stored_names=True)


def is_continued(record: Fields) -> bool:
    """Return whether the model's completion follows a GRPO prompt directly, with no line break or chat template."""
    columns = by_plain_name(record["columns"])
    texts = (unicodedata.normalize("NFC", str(columns[name])) for name in ("prompt", "text") if name in columns)
    return not record["turns"] and record["prompt"] in texts


def is_tokenised(schema: RowSchema) -> bool:
    """Return whether a GRPO data file that is read with this schema stores its prompts as token ids."""
    return schema.description.partition(",")[0] == "tokenised"
