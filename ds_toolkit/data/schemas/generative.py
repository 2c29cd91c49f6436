"""Recognises the columns of supervised data for a generative model: chats, instructions, pairs, text or tokens."""

import unicodedata
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import TOKEN_COLUMNS, Chat, Example, Pair, RowSchema, Text, asked, continued, tokens_in
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, is_blank, plain_name, structured, text_in
from ds_toolkit.data.names import CHATS, DETAILS, REPLIES, SIDE_COLUMNS, SIDES, SOURCE_TARGET_PAIRS
from ds_toolkit.data.records import columns_of, require_column
from ds_toolkit.data.schemas.chats import is_chat, outer_roles, reply_in, tools_in, turn, turns_in, with_system
from ds_toolkit.errors import UserError

_TOKENISED = "tokenised"
# The source columns that hold a question. If the row also has a `context` column, it goes before the question.
_QUESTION_COLUMNS = ("question", "query", "problem", "prompt")
_UNREAD_MEDIA = ("video", "audio")
_NAME_THE_COLUMNS = "Name the input and the answer with --source_column and --target_column."


def recognise(fields: Fields, settings: Settings, source: str, needs_targets: bool) -> RowSchema:
    """Work out what a file's columns mean, and return the `RowSchema` that builds examples from its rows.

    `fields` has every column of the file, each with a typical value.
    """
    columns, found = by_plain_name(fields), columns_of(source, fields)
    schema = _base_schema(columns, settings, found, needs_targets)
    if columns.keys() & {f"{kind}{plural}" for kind in _UNREAD_MEDIA for plural in ("", "s")}:
        schema = replace(schema, build=partial(_without_media, schema))
    has_prefix = settings.source_prefix and "source_prefix" in settings.given
    if has_prefix and (schema.is_chat or schema.description == _TOKENISED):
        raise UserError(f"{source} holds tokens or chat messages, which take no --source_prefix. Drop that flag.")
    if schema.is_chat or (settings.applies_chat_template and schema.is_pair):
        return _as_chat_schema(schema, settings)
    return schema


def has_chosen_and_rejected(columns: Fields) -> bool:
    """Return whether the columns include a chosen and a rejected answer."""
    return preference_columns(columns) is not None


def preference_columns(columns: Fields) -> tuple[str, str] | None:
    """Return the column names of the chosen and the rejected answer, or None if either is missing."""
    if columns.keys() >= {f"{side}_ids" for side in SIDES}:
        return SIDES
    return next((names for names in SIDE_COLUMNS if columns.keys() >= set(names)), None)


def has_answer(columns: Fields) -> bool:
    """Return whether a file of preference pairs also has a separate answer column or chat for supervised training."""
    chats = (columns[name] for name in CHATS if is_chat(columns.get(name)))
    is_named = columns.keys() & {*REPLIES, "input_ids", "text"} or any(
        columns.keys() >= {*pair} for pair in SOURCE_TARGET_PAIRS
    )
    return bool(is_named) or any(map(ends_in_answer, chats))


def ends_in_answer(turns: Any) -> bool:
    return outer_roles(turns)[1] == "assistant"


def _without_media(schema: RowSchema, fields: Fields) -> Example:
    """Build an example from a row with `schema`, after checking that the row needs no video or audio.

    A row whose text refers to such a file raises `BadRowError`, because the model would never get the file.
    """
    for kind in _UNREAD_MEDIA:
        is_listed = structured(fields.get(kind) or fields.get(f"{kind}s"))
        if is_listed and any(f"<{kind}>" in str(value) for value in fields.values()):
            raise BadRowError(f"its text refers to <{kind}>, and no {kind} is read. Remove the row")
    return schema.build(fields)


def _as_chat_schema(schema: RowSchema, settings: Settings) -> RowSchema:
    """Wrap a `RowSchema` so that it returns every example as a chat.

    A chat without a system turn gets one from the row's "system" column, or else from --system_prompt, if either is
    set.
    """

    def as_chat(example: Example, system: str | None = None) -> Chat:
        if isinstance(example, Pair):
            *history, question = example.turns or [turn("user", example.source)]
            prompt = [*history, turn("user", settings.source_prefix + question["content"])]
            answer = [] if example.target is None else [turn("assistant", example.target)]
            example = Chat(prompt + answer, first_learnt=1, is_from_pair=True)
        assert isinstance(example, Chat)
        return with_system(example, system or unicodedata.normalize("NFC", settings.system_prompt or ""))

    def build(fields: Fields) -> Chat:
        return as_chat(schema.build(fields), None if is_blank(fields.get("system")) else text_in(fields, "system"))

    return RowSchema(
        schema.description if schema.is_chat else f"{schema.description}, as a chat",
        build,
        (*schema.columns, "system"),
        ask=lambda text: as_chat(asked(text)),
        is_chat=True,
        is_pair=schema.is_pair,
    )


def _base_schema(columns: Fields, settings: Settings, found: str, needs_targets: bool) -> RowSchema:
    """Choose how a file's rows are read: by flags such as --source_column if any is given, or else by column names."""
    if settings.source_column or settings.target_column:
        return _named_schema(columns, settings, found, needs_targets)
    if settings.dataset_text_field and needs_targets:
        require_column(name := plain_name(settings.dataset_text_field), "--dataset_text_field", columns, found)
        return _chat_schema(name, None) if is_chat(columns[name]) else _text_schema(name)
    if needs_targets and (sides := preference_columns(columns)) and not has_answer(columns):
        flags = f"the prompt's --source_column and --target_column {sides[0]}"
        if is_chat(columns.get(sides[0])) and outer_roles(columns[sides[0]])[0] != "assistant":
            flags = f"--dataset_text_field {sides[0]}"
        raise UserError(
            f"{found}. These are preference pairs, which --task dpo learns from, with no other rows beside them. To "
            f"fine-tune on the chosen answers alone, give {flags}."
        )
    if "input_ids" in columns:
        has_labels = "labels" in columns
        read = tuple(name for name in TOKEN_COLUMNS if has_labels or name != "labels")
        return RowSchema(_TOKENISED, partial(tokens_in, has_labels=has_labels), read, continued)
    chats = [name for name in CHATS if name in columns and (name == "messages" or is_chat(columns[name]))]
    if len(chats) > 1:
        raise UserError(f"{found}, and the chat could be {' or '.join(chats)}. Name it with --source_column.")
    if chats:
        return _chat_schema(chats[0], None)
    if "translation" in columns and isinstance(texts := structured(columns["translation"]), dict):
        return _translation_schema(texts, settings, found)
    if codes := _languages_among(columns, settings):
        return _pair_schema(columns, *codes, needs_targets)
    replies = [name for name in REPLIES if name in columns]
    if "instruction" in columns and (replies or not needs_targets):
        return _instruction_schema(columns, replies, found, needs_targets)
    pairs = [pair for pair in SOURCE_TARGET_PAIRS if columns.keys() >= set(pair)]
    if len(pairs) > 1:
        raise UserError(f"{found}, which could mean {' or '.join(map(' -> '.join, pairs))}. {_NAME_THE_COLUMNS}")
    if pairs:
        return _pair_schema(columns, *pairs[0], needs_targets)
    sources = {name for name, _ in SOURCE_TARGET_PAIRS if name in columns}
    if not needs_targets and len(sources) == 1 and sources != {"text"}:
        return _pair_schema(columns, sources.pop(), None, needs_targets)
    if "text" in columns:
        return _text_schema("text") if needs_targets else _pair_schema(columns, "text", None, needs_targets)
    raise UserError(f"{found}, which are not recognised. {_NAME_THE_COLUMNS}")


def _named_schema(columns: Fields, settings: Settings, found: str, needs_targets: bool) -> RowSchema:
    """Return the schema for the columns that --source_column and --target_column name."""
    source, target = (plain_name(name) if name else None for name in (settings.source_column, settings.target_column))
    replies = [name for name in ([target] if target else REPLIES) if name in columns and name not in DETAILS]
    if "instruction" in columns and source in (None, "instruction") and replies:
        return _instruction_schema(columns, replies, found, needs_targets)
    if source is None:
        sources = list(dict.fromkeys(name for name, _ in SOURCE_TARGET_PAIRS if name in columns.keys() - {target}))
        if len(sources) != 1:
            raise UserError(f"{found}. --target_column needs --source_column beside it.")
        source = sources[0]
    require_column(source, "--source_column", columns, found)
    if target and needs_targets:
        require_column(target, "--target_column", columns, found)
    target = target or next(
        (answer for name, answer in SOURCE_TARGET_PAIRS if name == source and answer in columns), None
    )
    if target is None and needs_targets and not is_chat(columns[source]):
        return _text_schema(source)
    return _pair_schema(columns, source, target if target in columns else None, needs_targets)


def _text_schema(column: str) -> RowSchema:
    return RowSchema(column, lambda fields: Text(text_in(fields, column, may_be_blank=True)), (column,), continued)


def _answer_in(fields: Fields, column: str | None, needs_targets: bool) -> str | None:
    """Return the answer in a row's `column`, or None if `column` is None.

    If `needs_targets` is false, as for a test file, a row without an answer gives None instead of an error.
    """
    if column is None:
        return None
    # An empty string is an answer. Only None and NaN count as missing.
    if not needs_targets and is_blank(fields.get(column)) and not isinstance(fields.get(column), str):
        return None
    return text_in(fields, column, may_be_blank=True)


def _pair_schema(columns: Fields, source: str, target: str | None, needs_targets: bool) -> RowSchema:
    if is_chat(columns[source]):
        return _chat_schema(source, target, needs_targets)
    context = "context" if source in _QUESTION_COLUMNS and "context" in columns.keys() - {target} else None
    system = "system" if "system" in columns.keys() - {source, target} else None
    # A `text` column without a target is a prompt for the model to continue.
    is_prompt = source == "prompt" or (source == "text" and target is None)

    def build(fields: Fields) -> Pair:
        def line_of(column: str | None) -> str:
            return "" if not column or is_blank(fields.get(column)) else text_in(fields, column) + "\n"

        question, before = text_in(fields, source), line_of(context)
        if source == "prompt" and before.strip() in question:
            # The prompt already contains the context, so do not add it again.
            before = ""
        return Pair(
            line_of(system) + before + question,
            _answer_in(fields, target, needs_targets),
            is_prompt,
            turns=[turn("user", before + question)],
            ends_in_question=bool(before),
        )

    description = ", ".join(filter(None, (system, context, source))) + (f" -> {target}" if target else "")
    read = (system, context, source, target)
    return RowSchema(description, build, read, continued if is_prompt else asked, is_pair=True)


def _chat_schema(column: str, answer: str | None, needs_targets: bool = True) -> RowSchema:
    def build(fields: Fields) -> Chat:
        turns = turns_in(fields, column)
        if answer is None or (is_blank(fields.get(answer)) and not needs_targets):
            return Chat(turns, tools_in(fields))
        return Chat(turns + reply_in(fields, answer), tools_in(fields), len(turns))

    description = f"chat in {column}" + (f" -> {answer}" if answer else "")
    return RowSchema(description, build, (column, answer, "tools"), is_chat=True)


def _languages_among(names: Fields, settings: Settings) -> tuple[str, str] | None:
    """Return the keys in `names` that match --source_lang and --target_lang, or None if either has no match.

    An mBART code such as en_XX also matches the shorter key "en".
    """
    codes = [plain_name(code or "") for code in (settings.source_lang, settings.target_lang)]
    source, target = (code if code in names else code.split("_")[0] for code in codes)
    return (source, target) if source and source in names and target in names else None


def _translation_schema(typical: Fields, settings: Settings, found: str) -> RowSchema:
    codes = _languages_among(by_plain_name(typical), settings)
    if codes is None:
        raise UserError(
            f"{found}, with translations between {' and '.join(typical)}. Choose the direction with --source_lang and "
            "--target_lang."
        )

    def build(fields: Fields) -> Pair:
        texts = structured(fields.get("translation"))
        if not isinstance(texts, dict):
            raise BadRowError('"translation" must be an object with a text per language')
        return Pair(*(text_in(by_plain_name(texts), code) for code in codes))  # type: ignore[arg-type]

    return RowSchema(f"translation {' -> '.join(codes)}", build, ("translation",), is_pair=True)


def _instruction_schema(columns: Fields, replies: list[str], found: str, needs_targets: bool) -> RowSchema:
    if len(replies) > 1:
        raise UserError(f"{found}, and the answer could be {' or '.join(replies)}. {_NAME_THE_COLUMNS}")
    reply = next(iter(replies), None)

    def build(fields: Fields) -> Pair:
        def filled(*names: str) -> list[str]:
            return [text_in(fields, name) for name in names if not is_blank(fields.get(name))]

        history, question = _history(fields.get("history")), [text_in(fields, "instruction"), *filled(*DETAILS)]
        turns = list(map(turn, cycle(("user", "assistant")), [*history, "\n".join(question).strip()]))
        answer = _answer_in(fields, reply, needs_targets)
        source = "\n".join([*filled("system"), *history, *question]).strip()
        return Pair(source, answer, turns=turns, ends_in_question=bool(history))

    read = ("system", "history", "instruction", *DETAILS)
    description = ", ".join(name for name in read if name in columns) + (f" -> {reply}" if reply else "")
    return RowSchema(description, build, (*read, reply), is_pair=True)


def _history(value: Any) -> list[str]:
    exchanges = [] if is_blank(value) else structured(value)
    if not isinstance(exchanges, list) or not all(
        isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges
    ):
        raise BadRowError('"history" must be a list of [question, answer] pairs')
    return [text_in({"history": text}, "history") for exchange in exchanges for text in exchange]
