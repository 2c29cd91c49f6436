"""Converts the common ways of storing a conversation (OpenAI, ShareGPT, Anthropic) to chat-template messages."""

import json
from dataclasses import replace
from typing import Any

from ds_toolkit.data.examples import Chat
from ds_toolkit.data.fields import (
    BadRowError,
    Fields,
    by_plain_name,
    is_blank,
    plain_name,
    structured,
    text_in,
    truth_of,
)

# The keys under which a turn stores its reasoning, and whether the loss covers the turn. The second key is set only if
# the row gives a weight.
REASONING, IS_LEARNT = "reasoning_content", "is_learnt"
# The character that marks each image in a turn's text, and the key under which a turn lists its image files.
IMAGE, IMAGE_FILES = "\ue002", "image files"

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text", "tool_result", "tool_response"), "text"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_calls", "tool_use", "function_call"), "call"),
}
IMAGE_PARTS = ("image", "image_url", "input_image")
_REASONING_KEYS = (REASONING, "reasoning", "thinking")
_WEIGHT_KEYS = ("loss_weight", "weight", "train", "training", "loss", "loss_scale")
_CONVERTED_KEYS = {"from", "value", "function_call", "tool_calls", *_REASONING_KEYS, *_WEIGHT_KEYS}


def is_chat(value: Any) -> bool:
    """Return whether a value is a list of dicts, or text that parses as one."""
    turns = structured(value)
    return isinstance(turns, list) and bool(turns) and isinstance(turns[0], dict)


def turn(role: str, content: str) -> Fields:
    return {"role": role, "content": content}


def with_system(chat: Chat, prompt: str | None) -> Chat:
    """Return the chat with `prompt` as its system turn, unless it already has a system turn."""
    if not prompt or chat.messages[0]["role"] == "system":
        return chat
    first_learnt = chat.first_learnt + 1 if chat.first_learnt else 0
    return replace(chat, messages=[turn("system", prompt), *chat.messages], first_learnt=first_learnt)


def turns_in(fields: Fields, column: str) -> list[Fields]:
    turns = structured(fields.get(column))
    if not turns or not isinstance(turns, list) or not all(isinstance(stored, dict) for stored in turns):
        raise BadRowError(f'{column!r} must be a list of objects with a "role" and a "content"')
    return [_read_turn(by_plain_name(stored)) for stored in turns]


def holds_turns(value: Any) -> bool:
    """Return whether a value is a list of turns or a single turn."""
    value = structured(value)
    return is_chat(value) or (isinstance(value, dict) and bool(value.keys() & {"role", "from"}))


def outer_roles(value: Any) -> tuple[str | None, str | None]:
    """Return the roles of the first and the last turn of a stored chat. An unknown role is None."""

    def role(stored: Any) -> str | None:
        names = {plain_name(str(key)): member for key, member in stored.items()} if isinstance(stored, dict) else {}
        return _ROLES.get(str(names.get("from") or names.get("role")).strip().casefold())

    turns = _as_list(value)
    return role(turns[0]), role(turns[-1])


def reply_in(fields: Fields, column: str) -> list[Fields]:
    """Return the answer in a column as a list of turns. It may be stored as turns, as one turn or as text."""
    reply = structured(fields.get(column))
    if not holds_turns(reply):
        return [turn("assistant", text_in(fields, column))]
    return turns_in({column: _as_list(reply)}, column)


def tools_in(fields: Fields) -> list[Any] | None:
    tools = structured(fields.get("tools"))
    if tools and not isinstance(tools, list):
        raise BadRowError("'tools' must be a list of the tools' descriptions")
    return tools or None


def _read_turn(stored: Fields) -> Fields:
    """Convert a stored turn to a message with "role" and "content", and any tool calls, reasoning and weight."""
    stored = {key: value for key, value in stored.items() if value is not None}
    speaker = text_in(stored, "from" if "from" in stored else "role").strip().casefold()
    if speaker not in _ROLES:
        raise BadRowError(f"the role {speaker[:40]!r} is not known. Use system, user, assistant or tool")
    role, content = _ROLES[speaker], stored.get("value", stored.get("content"))
    calls = stored.get("tool_calls") or stored.get("function_call") or []
    if speaker == "function_call":
        calls, content = content, ""
    calls = _as_list(calls)
    reasoning = next((text_in(stored, key) for key in _REASONING_KEYS if not is_blank(stored.get(key))), "")
    read = {key: value for key, value in stored.items() if key not in _CONVERTED_KEYS}
    weighted = [stored]
    if isinstance(content, list):
        parts = [by_plain_name(part) if isinstance(part, dict) else {"text": part} for part in content]
        content, reasoning = _joined(parts, "text"), reasoning or _joined(parts, "reasoning")
        calls += [call for part in parts if _kind(part) == "call" for call in _as_list(part.get("value", part))]
        if any(part.keys() & set(_WEIGHT_KEYS) for part in parts):
            weighted = [stored | part for part in parts]
        if any(part.get("type") == "tool_result" for part in parts):
            role = "tool"
            read |= next(({"tool_call_id": part["tool_use_id"]} for part in parts if part.get("tool_use_id")), {})
    elif isinstance(content, dict) and role == "tool":
        content = json.dumps(content, ensure_ascii=False)
    text = "" if (calls or reasoning) and content is None else text_in({"content": content}, "content", True)
    extras = {"tool_calls": [*map(_call, calls)], REASONING: reasoning}
    return read | turn(role, text) | {key: value for key, value in extras.items() if value} | _weight(weighted)


def _as_list(value: Any) -> list[Any]:
    """Return a copy of a list, or wrap any other value in a list. Text that holds a list is parsed first."""
    value = structured(value)
    return list(value) if isinstance(value, list) else [value]


def _kind(part: Fields) -> str:
    """Return whether a content part is "text", "reasoning" or a "call", and refuse any other type of part."""
    kind = str(part.get("type") or "text")
    if kind in IMAGE_PARTS:
        raise BadRowError(f"a turn has a part of the type {kind!r}. Use a model that takes images, or remove it")
    if kind == "tools":
        raise BadRowError("a turn has a part of the type 'tools'. Move that list to a column named tools")
    if kind not in _PARTS:
        raise BadRowError(f"a turn has a part of the type {kind[:40]!r}, which cannot be read. Remove it")
    return _PARTS[kind]


def _joined(parts: list[Fields], kind: str) -> str:
    """Concatenate the text of those parts of a message's content whose kind is `kind`: "text" or "reasoning"."""
    texts = []
    for part in (part for part in parts if _kind(part) == kind):
        key = next((key for key in ("text", "value", "content", *_REASONING_KEYS) if part.get(key) is not None), "text")
        is_nested = isinstance(part.get(key), list) and all(isinstance(member, dict) for member in part[key])
        texts.append(_joined(part[key], "text") if is_nested else text_in(part, key, may_be_blank=True))
    return "".join(texts)


def _weight(owners: list[Fields]) -> dict[str, bool]:
    """Read a chat turn's loss weight: 1 if the loss covers the turn, and 0 if not. Refuse any other weight.

    `owners` are the dicts to search for the weight: the turn itself, or the parts of its content. Return `{IS_LEARNT:
    True}` or `{IS_LEARNT: False}`, or an empty dict if the turn has no weight.
    """
    # None stands for a turn or a part without a weight.
    found: set[bool | None] = set()
    for owner in owners:
        if owner.get("train_detail"):
            raise BadRowError("'train_detail' weighs parts of a turn, but only whole turns can be learnt. Remove it")
        given = {key: owner[key] for key in _WEIGHT_KEYS if not is_blank(owner.get(key))}
        for key, value in given.items():
            if (weight := truth_of(value)) is None:
                raise BadRowError(f"a turn's {key!r} is {str(value)[:40]}, and a turn is learnt or not. Give 0 or 1")
            found.add(weight)
        if not given:
            found.add(None)
    if len(found) > 1:
        raise BadRowError("a turn has weights that differ, and is learnt whole or not at all. Give it one weight")
    return {} if found <= {None} else {IS_LEARNT: found == {True}}


def _call(call: Any) -> Fields:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError('a tool call must be an object with a "name" and "arguments"')
    # OpenAI stores the arguments as a JSON string. Parse it, or the chat template would quote it a second time.
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "input") if function.get(key)), {})
    function = {"name": function["name"], "arguments": structured(arguments) or {}}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": function}
