"""Recognises the columns of preference data: pairs of answers, or single answers labelled as good or bad.

Each answer is read together with its prompt, in the same way as a row for supervised training.
"""

from dataclasses import replace

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import IGNORED, Chat, Example, Judged, Preference, RowSchema, Tokens, continued
from ds_toolkit.data.fields import (
    BadRowError,
    Fields,
    by_plain_name,
    integers_in,
    is_blank,
    number_of,
    plain_name,
    truth_of,
)
from ds_toolkit.data.labels import WRITE_POINTS, ambiguous_comma_warning
from ds_toolkit.data.names import CHATS, PROMPTS, REPLIES, VERDICTS
from ds_toolkit.data.records import columns_of
from ds_toolkit.data.schemas.chats import holds_turns, is_chat, outer_roles, reply_in
from ds_toolkit.data.schemas.generative import ends_in_answer, preference_columns, recognise
from ds_toolkit.errors import UserError


def pair_schema(fields: Fields, settings: Settings, source: str) -> RowSchema:
    """Return the `RowSchema` for a file that has a chosen and a rejected answer in each row."""
    columns = by_plain_name(fields)
    if (sides := preference_columns(columns)) is None:
        raise UserError(
            f"{columns_of(source, fields)}, and --task {settings.task} needs chosen and rejected. Rename the two "
            f"answers' columns{', or use --task kto on their labels' if verdict_column(columns) else ''}."
        )
    if settings.target_column:
        raise UserError(f"The answers of a pair are its columns {' and '.join(sides)}. Drop --target_column.")
    chosen, rejected = (_answer_schema(columns, settings, source, side, sides) for side in sides)
    has_margin = settings.task == "reward" and "margin" in columns

    def build(record: Fields) -> Preference:
        return Preference(chosen.build(record), rejected.build(record), _margin(record) if has_margin else None)

    read, description = (*chosen.columns, *rejected.columns), chosen.description.replace(sides[0], " over ".join(sides))
    if has_margin:
        read, description = (*read, "margin"), f"{description}, with a margin"
    return replace(chosen, description=description, build=build, columns=read)


def judged_schema(fields: Fields, settings: Settings, source: str) -> RowSchema:
    """Return the `RowSchema` for KTO data: each row has one answer, and a label that says whether it is good."""
    columns = by_plain_name(fields)
    if (label := verdict_column(columns)) is None:
        raise UserError(
            f"{columns_of(source, fields)}, and --task kto needs a label that is true or false. Add that column."
        )
    answer = _tokenised_schema(columns, "completion") or recognise(fields, settings, source, needs_targets=True)
    if not (answer.is_chat or answer.is_pair or columns.keys() & {"prompt_ids", "labels"}):
        raise UserError(f"{columns_of(source, fields)}, and --task kto needs a prompt apart from its completion.")

    def build(record: Fields) -> Judged:
        if (verdict := truth_of(record.get(label))) is None:
            raise BadRowError(f"{label!r} is {str(record.get(label))[:40]}. Give true or false")
        return Judged(answer.build(record), verdict)

    read = (*answer.columns, label)
    return replace(answer, description=f"{answer.description}, judged by {label}", build=build, columns=read)


def verdict_column(columns: Fields) -> str | None:
    """Return the name of the column that holds a true-or-false label, or None if there is no such column."""
    return next((name for name in VERDICTS if truth_of(columns.get(name)) is not None), None)


def _margin(record: Fields) -> float:
    margin = 0.0 if is_blank(record.get("margin")) else number_of(record["margin"])
    if margin is None:
        raise BadRowError(f"'margin' is {str(record['margin'])[:40]}. Give a number")
    if warning := ambiguous_comma_warning([str(record.get("margin"))], "'margin'"):
        raise BadRowError(f"{warning}. {WRITE_POINTS.removesuffix('.')}")
    return margin


def _answer_schema(columns: Fields, settings: Settings, source: str, side: str, sides: tuple[str, str]) -> RowSchema:
    """Return a `RowSchema` that reads the prompt and one answer of a preference pair. `side` is the answer's column."""
    if tokens := _tokenised_schema(columns, side):
        return tokens
    # Ignore any answer for supervised training that the file has in addition to the pair.
    answered = [name for name in CHATS if is_chat(columns.get(name)) and ends_in_answer(columns[name])]
    columns = {name: value for name, value in columns.items() if name not in (*REPLIES, *answered)}
    prompt = settings.source_column or next((name for name in PROMPTS if name in columns), None)
    has_turns = holds_turns(columns[side])
    is_answer_alone = has_turns and _begins_with_answer(columns[side])
    if prompt is None or (has_turns and not is_answer_alone):
        if is_answer_alone or (not has_turns and _may_have_prompt_column(columns, sides)):
            remedy = "Name its --source_column"
            if not has_turns:
                remedy += f", or keep only {' and '.join(sides)} if they have none"
            raise UserError(f"{columns_of(source, columns)}, and none is known as a prompt. {remedy}.")
        whole = recognise(columns, replace(settings, source_column=None, dataset_text_field=side), source, True)
        return _with_prompt_inside(whole, side) if whole.is_chat else whole
    named = replace(settings, source_column=plain_name(prompt), target_column=side)
    if not has_turns:
        return recognise(columns, named, source, needs_targets=True)
    chat_schema = recognise(columns, replace(named, apply_chat_template=True), source, needs_targets=True)

    def build(record: Fields) -> Example:
        chat, reply = chat_schema.build(record | {side: "-"}), reply_in(record, side)
        assert isinstance(chat, Chat)
        if reply[0]["role"] != "assistant":
            raise BadRowError(f"{side!r} has the prompt's turns too, unlike in most rows. Leave only the answer")
        return replace(chat, messages=chat.messages[:-1] + reply)

    return replace(chat_schema, build=build, is_pair=False)


def _with_prompt_inside(whole: RowSchema, side: str) -> RowSchema:
    """Wrap a `RowSchema` for preference data that has no prompt column, so that it refuses a row without a prompt.

    `side` is the column of the chosen or the rejected answer. That column must hold the whole chat. If it holds only
    the answer, the wrapped schema raises `BadRowError`.
    """

    def build(record: Fields) -> Example:
        chat = whole.build(record)
        assert isinstance(chat, Chat)
        if _begins_with_answer(record[side]) and all(turn["role"] != "user" for turn in chat.messages):
            raise BadRowError(f"{side!r} lacks the prompt's turns, unlike in most rows. Put them before the answer")
        return chat

    return replace(whole, build=build)


def _begins_with_answer(turns: object) -> bool:
    return outer_roles(turns)[0] == "assistant"


def _may_have_prompt_column(columns: Fields, sides: tuple[str, str]) -> bool:
    """Guess whether a file of preference pairs keeps its prompts in a column whose name is not recognised.

    The alternative is that the chosen and the rejected text both begin with the prompt. So the guess is True if those
    two texts begin with different words, and some other column holds text.
    """
    first_words = {tuple(str(columns.get(side)).split()[:2]) for side in sides}
    others = (columns[name] for name in columns.keys() - {*sides, "id", "idx"})
    return len(first_words) > 1 and any(isinstance(value, str) and number_of(value) is None for value in others)


def _tokenised_schema(columns: Fields, answer: str) -> RowSchema | None:
    """Return the schema of an answer that is stored as token ids, or None if it is not stored that way."""
    name, has_prompt = f"{answer}_ids", "prompt_ids" in columns

    def build(record: Fields) -> Tokens:
        prompt, tokens = integers_in(record, "prompt_ids") if has_prompt else [], integers_in(record, name)
        return Tokens(prompt + tokens, [IGNORED] * len(prompt) + tokens)

    description = f"prompt_ids -> {name}" if has_prompt else name
    return RowSchema(description, build, ("prompt_ids", name), continued) if name in columns else None
