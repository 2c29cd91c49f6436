"""Recognising pairs of answers, and single answers with a verdict. Each answer is read as a supervised row would be."""

from dataclasses import replace

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import IGNORED, Chat, Example, Judged, Preference, RowSchema, Tokens, continued
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, integers_in, is_blank, number_of, plain_name
from ds_toolkit.data.labels import WRITE_POINTS, comma_doubt
from ds_toolkit.data.names import CHATS, PROMPTS, REPLIES, VERDICTS
from ds_toolkit.data.records import columns_of
from ds_toolkit.data.schemas.chats import holds_turns, is_chat, outer_roles, reply_in
from ds_toolkit.data.schemas.generative import ends_in_answer, recognise, sides_in
from ds_toolkit.errors import UserError

_TRUTH = {"true": True, "false": False}


def pair_shape(fields: Fields, settings: Settings, source: str) -> RowSchema:
    """The shape of a source with a chosen and a rejected answer in each record."""
    columns = by_plain_name(fields)
    if (sides := sides_in(columns)) is None:
        raise UserError(
            f"{columns_of(source, fields)}, and --task {settings.task} needs chosen and rejected. Rename the two "
            "answers' columns" + ", or use --task kto on their labels" * bool(verdict_column(columns)) + "."
        )
    if settings.target_column:
        raise UserError(f"The answers of a pair are its columns {' and '.join(sides)}. Drop --target_column.")
    chosen, rejected = (_side(columns, settings, source, side, sides) for side in sides)
    has_margin = settings.task == "reward" and "margin" in columns

    def build(record: Fields) -> Preference:
        return Preference(chosen.build(record), rejected.build(record), _margin(record) if has_margin else None)

    read = (*chosen.columns, *rejected.columns, *["margin"] * has_margin)
    description = chosen.description.replace(sides[0], " over ".join(sides))
    if has_margin:
        description += ", with a margin"
    return replace(chosen, description=description, build=build, columns=read)


def judged_shape(fields: Fields, settings: Settings, source: str) -> RowSchema:
    """The shape of a source whose records have one answer, and a label that says whether it is desirable."""
    columns = by_plain_name(fields)
    if (label := verdict_column(columns)) is None:
        raise UserError(
            f"{columns_of(source, fields)}, and --task kto needs a label that is true or false. Add that column."
        )
    answer = _given_tokens(columns, "completion") or recognise(fields, settings, source, needs_targets=True)
    if not (answer.is_chat or answer.is_pair or columns.keys() & {"prompt_ids", "labels"}):
        raise UserError(f"{columns_of(source, fields)}, and --task kto needs a prompt apart from its completion.")

    def build(record: Fields) -> Judged:
        if (verdict := _verdict(record.get(label))) is None:
            raise BadRowError(f"{label!r} is {str(record.get(label))[:40]}. Give true or false")
        return Judged(answer.build(record), verdict)

    read = (*answer.columns, label)
    return replace(answer, description=f"{answer.description}, judged by {label}", build=build, columns=read)


def verdict_column(columns: Fields) -> str | None:
    return next((name for name in VERDICTS if _verdict(columns.get(name)) is not None), None)


def _verdict(value: object) -> bool | None:
    return _TRUTH.get(str(value).strip().lower(), {1.0: True, 0.0: False, None: None}.get(number_of(value)))


def _margin(record: Fields) -> float:
    margin = 0.0 if is_blank(record.get("margin")) else number_of(record["margin"])
    if margin is None:
        raise BadRowError(f"'margin' is {str(record['margin'])[:40]}. Give a number")
    if doubt := comma_doubt([str(record.get("margin"))], "'margin'"):
        raise BadRowError(f"{doubt}. {WRITE_POINTS.removesuffix('.')}")
    return margin


def _side(columns: Fields, settings: Settings, source: str, side: str, sides: tuple[str, str]) -> RowSchema:
    """The shape of one answer with its prompt."""
    if tokens := _given_tokens(columns, side):
        return tokens
    # A supervised answer beside the pair is no part of it.
    answered = [name for name in CHATS if is_chat(columns.get(name)) and ends_in_answer(columns[name])]
    columns = {name: value for name, value in columns.items() if name not in (*REPLIES, *answered)}
    prompt = settings.source_column or next((name for name in PROMPTS if name in columns), None)
    has_turns = holds_turns(columns[side])
    is_answer_alone = has_turns and _begins_with_answer(columns[side])
    if prompt is None or (has_turns and not is_answer_alone):
        if is_answer_alone or (not has_turns and _may_have_prompt_apart(columns, sides)):
            remedy = "Name its --source_column"
            if not has_turns:
                remedy += f", or keep only {' and '.join(sides)} if they have none"
            raise UserError(f"{columns_of(source, columns)}, and none is known as a prompt. {remedy}.")
        whole = recognise(columns, replace(settings, source_column=None, dataset_text_field=side), source, True)
        return _with_prompt_inside(whole, side) if whole.is_chat else whole
    named = replace(settings, source_column=plain_name(prompt), target_column=side)
    if not has_turns:
        return recognise(columns, named, source, needs_targets=True)
    asking = recognise(columns, replace(named, apply_chat_template=True), source, needs_targets=True)

    def build(record: Fields) -> Example:
        chat, reply = asking.build(record | {side: "-"}), reply_in(record, side)
        assert isinstance(chat, Chat)
        if reply[0]["role"] != "assistant":
            raise BadRowError(f"{side!r} has the prompt's turns too, unlike in most rows. Leave only the answer")
        return replace(chat, messages=chat.messages[:-1] + reply)

    return replace(asking, build=build, is_pair=False)


def _with_prompt_inside(whole: RowSchema, side: str) -> RowSchema:
    """The shape of whole conversations, which refuses a row that has only its answer there."""

    def build(record: Fields) -> Example:
        chat = whole.build(record)
        assert isinstance(chat, Chat)
        if _begins_with_answer(record[side]) and all(turn["role"] != "user" for turn in chat.messages):
            raise BadRowError(f"{side!r} lacks the prompt's turns, unlike in most rows. Put them before the answer")
        return chat

    return replace(whole, build=build)


def _begins_with_answer(turns: object) -> bool:
    return outer_roles(turns)[0] == "assistant"


def _may_have_prompt_apart(columns: Fields, sides: tuple[str, str]) -> bool:
    """Whether the two texts differ from their first words on, and another column has text."""
    first_words = {tuple(str(columns.get(side)).split()[:2]) for side in sides}
    others = (columns[name] for name in columns.keys() - {*sides, "id", "idx"})
    return len(first_words) > 1 and any(isinstance(each, str) and number_of(each) is None for each in others)


def _given_tokens(columns: Fields, answer: str) -> RowSchema | None:
    """The shape of an answer that is tokenised already, if it is."""
    name, has_prompt = f"{answer}_ids", "prompt_ids" in columns

    def build(record: Fields) -> Tokens:
        prompt, tokens = integers_in(record, "prompt_ids") if has_prompt else [], integers_in(record, name)
        return Tokens(prompt + tokens, [IGNORED] * len(prompt) + tokens)

    return (
        RowSchema("prompt_ids -> " * has_prompt + name, build, ("prompt_ids", name), continued)
        if name in columns
        else None
    )
