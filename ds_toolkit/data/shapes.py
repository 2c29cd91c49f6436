"""Recognising what the columns mean to a model that generates."""

from functools import partial
from typing import Any

from ds_toolkit.config.groups import DataSettings
from ds_toolkit.data.chats import is_chat, tools_in, turns_in
from ds_toolkit.data.examples import TOKEN_COLUMNS, Chat, Pair, Shape, Text, asked, continued, tokens_in
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, is_blank, plain_name, structured, text_in
from ds_toolkit.data.names import ANSWERED, CHATS, DETAILS, REPLIES
from ds_toolkit.data.records import columns_of, require_column
from ds_toolkit.errors import UserError

CHAT = "chat"
_NAME_THE_COLUMNS = "Name the input and the answer with --source_column and --target_column."


def recognise(fields: Fields, settings: DataSettings, source: str, needs_targets: bool) -> Shape:
    """The shape of a source, from the columns of its first records."""
    columns, found = by_plain_name(fields), columns_of(source, fields)
    shape = _shape(columns, settings, found, needs_targets)
    if settings.source_prefix and shape.description.startswith(("tokenised", CHAT)):
        raise UserError(f"{source} holds tokens or chat messages, which take no --source_prefix. Drop that flag.")
    return shape


def _shape(columns: Fields, settings: DataSettings, found: str, needs_targets: bool) -> Shape:
    if settings.source_column or settings.target_column:
        return _named_shape(columns, settings, found, needs_targets)
    if "input_ids" in columns:
        return Shape("tokenised", partial(tokens_in, has_labels="labels" in columns), TOKEN_COLUMNS, continued)
    chats = [name for name in CHATS if name in columns and (name == "messages" or is_chat(columns[name]))]
    if len(chats) > 1:
        raise UserError(f"{found}, and the chat could be {' or '.join(chats)}. Name it with --source_column.")
    if chats:
        return _chat_shape(chats[0], None)
    if "translation" in columns and isinstance(texts := structured(columns["translation"]), dict):
        return _translation_shape(texts, settings, found)
    if (codes := _languages_among(columns, settings)) is not None:
        return _pair_shape(columns, *codes)
    replies = [name for name in REPLIES if name in columns]
    if "instruction" in columns and (replies or not needs_targets):
        return _instruction_shape(columns, replies, found)
    pairs = [pair for pair in ANSWERED if columns.keys() >= set(pair)]
    if len(pairs) > 1:
        raise UserError(f"{found}, which could mean {' or '.join(map(' -> '.join, pairs))}. {_NAME_THE_COLUMNS}")
    if pairs:
        return _pair_shape(columns, *pairs[0])
    sources = {name for name, _ in ANSWERED if name in columns}
    if not needs_targets and len(sources) == 1 and sources != {"text"}:
        return _pair_shape(columns, sources.pop(), None)
    if "text" in columns:
        return _text_shape("text") if needs_targets else _pair_shape(columns, "text", None)
    raise UserError(f"{found}, which are not recognised. {_NAME_THE_COLUMNS}")


def _named_shape(columns: Fields, settings: DataSettings, found: str, needs_targets: bool) -> Shape:
    source, target = (plain_name(name) if name else None for name in (settings.source_column, settings.target_column))
    replies = [name for name in ([target] if target else REPLIES) if name in columns and name not in DETAILS]
    if "instruction" in columns and source in (None, "instruction") and replies:
        return _instruction_shape(columns, replies, found)
    if source is None:
        sources = list(dict.fromkeys(name for name, _ in ANSWERED if name in columns.keys() - {target}))
        if len(sources) != 1:
            raise UserError(f"{found}. --target_column needs --source_column beside it.")
        source = sources[0]
    require_column(source, "--source_column", columns, found)
    if target and needs_targets:
        require_column(target, "--target_column", columns, found)
    target = target or next((answer for name, answer in ANSWERED if name == source and answer in columns), None)
    if target is None and needs_targets and not is_chat(columns[source]):
        return _text_shape(source)
    return _pair_shape(columns, source, target if target in columns else None)


def _text_shape(column: str) -> Shape:
    return Shape(column, lambda fields: Text(text_in(fields, column, may_be_blank=True)), (column,), continued)


def _pair_shape(columns: Fields, source: str, target: str | None) -> Shape:
    if is_chat(columns[source]):
        return _chat_shape(source, target)
    context = "context" if source == "question" and "context" in columns else None
    # Without an answer, a text is to be continued.
    is_prompt = source == "prompt" or (source == "text" and target is None)

    def build(fields: Fields) -> Pair:
        before = "" if not context or is_blank(fields.get(context)) else text_in(fields, context) + "\n"
        answer = text_in(fields, target, may_be_blank=True) if target else None
        return Pair(before + text_in(fields, source), answer, is_prompt)

    description = ", ".join(filter(None, (context, source))) + (f" -> {target}" if target else "")
    return Shape(description, build, (context, source, target), continued if is_prompt else asked)


def _chat_shape(column: str, answer: str | None) -> Shape:
    def build(fields: Fields) -> Chat:
        turns = turns_in(fields, column)
        if turns[0]["role"] != "system" and not is_blank(fields.get("system")):
            turns.insert(0, {"role": "system", "content": text_in(fields, "system")})
        if answer is None:
            return Chat(turns, tools_in(fields))
        is_listed = is_chat(fields.get(answer))
        reply = turns_in(fields, answer) if is_listed else [{"role": "assistant", "content": text_in(fields, answer)}]
        return Chat(turns + reply, tools_in(fields), len(turns))

    description = f"{CHAT} in {column}" + (f" -> {answer}" if answer else "")
    return Shape(description, build, (column, answer, "system", "tools"), _as_turn)


def _as_turn(text: str) -> Chat:
    return Chat([{"role": "user", "content": text}])


def _languages_among(names: Fields, settings: DataSettings) -> tuple[str, str] | None:
    """Match the language flags with the data's keys. mBART's codes, such as en_XX, are longer than the data's."""
    codes = [plain_name(code or "") for code in (settings.source_lang, settings.target_lang)]
    source, target = (code if code in names else code.split("_")[0] for code in codes)
    return (source, target) if source and source in names and target in names else None


def _translation_shape(first: Fields, settings: DataSettings, found: str) -> Shape:
    codes = _languages_among(by_plain_name(first), settings)
    if codes is None:
        raise UserError(
            f"{found}, with translations between {' and '.join(first)}. Choose the direction with --source_lang and "
            "--target_lang."
        )

    def build(fields: Fields) -> Pair:
        texts = structured(fields.get("translation"))
        if not isinstance(texts, dict):
            raise BadRowError('"translation" must be an object with a text per language')
        return Pair(*(text_in(by_plain_name(texts), code) for code in codes))  # type: ignore[arg-type]

    return Shape(f"translation {' -> '.join(codes)}", build, ("translation",))


def _instruction_shape(columns: Fields, replies: list[str], found: str) -> Shape:
    if len(replies) > 1:
        raise UserError(f"{found}, and the answer could be {' or '.join(replies)}. {_NAME_THE_COLUMNS}")
    reply = next(iter(replies), None)

    def build(fields: Fields) -> Pair:
        def filled(*names: str) -> list[str]:
            return [text_in(fields, name) for name in names if not is_blank(fields.get(name))]

        parts = [*filled("system"), *_history(fields.get("history")), text_in(fields, "instruction"), *filled(*DETAILS)]
        return Pair("\n".join(parts).strip(), text_in(fields, reply, may_be_blank=True) if reply else None)

    read = ("system", "history", "instruction", *DETAILS)
    description = ", ".join(name for name in read if name in columns) + (f" -> {reply}" if reply else "")
    return Shape(description, build, (*read, reply))


def _history(value: Any) -> list[str]:
    exchanges = [] if is_blank(value) else structured(value)
    if not isinstance(exchanges, list) or not all(isinstance(each, list) and len(each) == 2 for each in exchanges):
        raise BadRowError('"history" must be a list of [question, answer] pairs')
    return [text_in({"history": text}, "history") for each in exchanges for text in each]
