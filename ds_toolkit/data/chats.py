"""Conversations as chat templates take them, from OpenAI's form or ShareGPT's."""

import json
from typing import Any

from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, structured, text_in

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def is_chat(value: Any) -> bool:
    turns = structured(value)
    return isinstance(turns, list) and bool(turns) and isinstance(turns[0], dict)


def turns_in(fields: Fields, column: str) -> list[Fields]:
    turns = structured(fields.get(column))
    if not turns or not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRowError(f'{column!r} must be a list of objects with a "role" and a "content"')
    return [_turn(by_plain_name(turn)) for turn in turns]


def tools_in(fields: Fields) -> list[Any] | None:
    tools = structured(fields.get("tools"))
    if tools and not isinstance(tools, list):
        raise BadRowError("'tools' must be a list of the tools' descriptions")
    return tools or None


def _turn(turn: Fields) -> Fields:
    # Parquet gives every turn the keys of all.
    turn = {key: value for key, value in turn.items() if value is not None}
    speaker = text_in(turn, "from" if "from" in turn else "role").strip().casefold()
    if speaker not in _ROLES:
        raise BadRowError(f"the role {speaker[:40]!r} is not known. Use system, user, assistant or tool")
    content = turn.get("value", turn.get("content"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        calls, content = content, ""
    others = {key: turn[key] for key in turn.keys() - {"from", "value", "function_call", "tool_calls"}}
    if calls:
        calls = structured(calls)
        others["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if isinstance(content, dict) and _ROLES[speaker] == "tool":
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        content = "".join(map(_part, content))
    text = "" if calls and content is None else text_in({"content": content}, "content", may_be_blank=True)
    return others | {"role": _ROLES[speaker], "content": text}


def _part(part: Any) -> str:
    if isinstance(part, dict) and part.get("type", "text") not in _TEXT_PARTS:
        raise BadRowError(f"a turn has a part of the type {str(part['type'])[:40]!r}, and only text is read. Remove it")
    return text_in(part if isinstance(part, dict) else {"text": part}, "text", may_be_blank=True)


def _call(call: Any) -> Fields:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError('a tool call must be an object with a "name" and "arguments"')
    # OpenAI writes them as a string of JSON, which a template would quote once more.
    function = {"name": function["name"], "arguments": structured(function.get("arguments")) or {}}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": function}
