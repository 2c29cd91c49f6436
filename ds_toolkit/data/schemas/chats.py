"""Conversations as chat templates take them, from the forms in which people store them."""

import json
from dataclasses import replace
from typing import Any

from ds_toolkit.data.examples import Chat
from ds_toolkit.data.fields import (
    BadRowError,
    Fields,
    by_plain_name,
    is_blank,
    number_of,
    plain_name,
    structured,
    text_in,
)

# A turn's reasoning, and whether it is learnt where the row says so.
REASONING, IS_LEARNT = "reasoning_content", "is_learnt"
# Stands in a turn's text for each of its images, and the key of their files.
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
_TAKEN = {"from", "value", "function_call", "tool_calls", *_REASONING_KEYS, *_WEIGHT_KEYS}


def is_chat(value: Any) -> bool:
    turns = structured(value)
    return isinstance(turns, list) and bool(turns) and isinstance(turns[0], dict)


def turn(role: str, content: str) -> Fields:
    return {"role": role, "content": content}


def with_system(chat: Chat, prompt: str | None) -> Chat:
    """Put a system turn first, unless the chat has one."""
    if not prompt or chat.messages[0]["role"] == "system":
        return chat
    first_learnt = chat.first_learnt and chat.first_learnt + 1
    return replace(chat, messages=[turn("system", prompt), *chat.messages], first_learnt=first_learnt)


def turns_in(fields: Fields, column: str) -> list[Fields]:
    turns = structured(fields.get(column))
    if not turns or not isinstance(turns, list) or not all(isinstance(each, dict) for each in turns):
        raise BadRowError(f'{column!r} must be a list of objects with a "role" and a "content"')
    return [_read_turn(by_plain_name(each)) for each in turns]


def holds_turns(value: Any) -> bool:
    """Whether a value is a list of turns, or one turn alone."""
    value = structured(value)
    return is_chat(value) or (isinstance(value, dict) and bool(value.keys() & {"role", "from"}))


def outer_roles(value: Any) -> tuple[str | None, str | None]:
    """Who speaks first and last in a value that `holds_turns`. A role that is not known is None."""

    def role(stored: Any) -> str | None:
        names = {plain_name(str(key)): member for key, member in stored.items()} if isinstance(stored, dict) else {}
        return _ROLES.get(str(names.get("from") or names.get("role")).strip().casefold())

    turns = _as_list(value)
    return role(turns[0]), role(turns[-1])


def reply_in(fields: Fields, column: str) -> list[Fields]:
    """The turns of an answer that is stored as turns, as one turn or as text."""
    reply = structured(fields.get(column))
    if not holds_turns(reply):
        return [turn("assistant", text_in(fields, column))]
    return turns_in({column: reply if isinstance(reply, list) else [reply]}, column)


def tools_in(fields: Fields) -> list[Any] | None:
    tools = structured(fields.get("tools"))
    if tools and not isinstance(tools, list):
        raise BadRowError("'tools' must be a list of the tools' descriptions")
    return tools or None


def _read_turn(stored: Fields) -> Fields:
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
    read = {key: value for key, value in stored.items() if key not in _TAKEN}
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
    """A new list of a value's members, or of the value alone."""
    value = structured(value)
    return list(value) if isinstance(value, list) else [value]


def _kind(part: Fields) -> str:
    kind = str(part.get("type") or "text")
    if kind in IMAGE_PARTS:
        raise BadRowError(f"a turn has a part of the type {kind!r}. Use a model that takes images, or remove it")
    if kind == "tools":
        raise BadRowError("a turn has a part of the type 'tools'. Move that list to a column named tools")
    if kind not in _PARTS:
        raise BadRowError(f"a turn has a part of the type {kind[:40]!r}, which cannot be read. Remove it")
    return _PARTS[kind]


def _joined(parts: list[Fields], kind: str) -> str:
    texts = []
    for part in (part for part in parts if _kind(part) == kind):
        key = next((key for key in ("text", "value", "content", *_REASONING_KEYS) if part.get(key) is not None), "text")
        is_nested = isinstance(part.get(key), list) and all(isinstance(each, dict) for each in part[key])
        texts.append(_joined(part[key], "text") if is_nested else text_in(part, key, may_be_blank=True))
    return "".join(texts)


def _weight(owners: list[Fields]) -> dict[str, bool]:
    """Whether a turn is learnt, if it says so. `owners` are the turn, or its parts where those have weights."""
    found: set[float | None] = set()
    for owner in owners:
        if owner.get("train_detail"):
            raise BadRowError("'train_detail' weighs pieces of a turn, and a turn is learnt whole or not. Remove it")
        given = {key: owner[key] for key in _WEIGHT_KEYS if not is_blank(owner.get(key))}
        for key, value in given.items():
            weight = {"true": 1.0, "false": 0.0}.get(str(value).strip().lower(), number_of(value))
            if weight not in (0, 1):
                raise BadRowError(f"a turn's {key!r} is {str(value)[:40]}, and a turn is learnt or not. Give 0 or 1")
            found.add(weight)
        found |= set() if given else {None}
    if len(found) > 1:
        raise BadRowError("a turn has weights that differ, and is learnt whole or not. Give it one")
    return {} if found <= {None} else {IS_LEARNT: found == {1}}


def _call(call: Any) -> Fields:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError('a tool call must be an object with a "name" and "arguments"')
    # OpenAI writes them as a string of JSON, which a template would quote once more.
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "input") if function.get(key)), {})
    function = {"name": function["name"], "arguments": structured(arguments) or {}}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": function}
