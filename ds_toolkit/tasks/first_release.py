"""Chats as the first release encoded them, so that a run which it began goes on with the same rows.

Nothing here may change. It learnt each answer as it stands in the whole conversation, so without any reasoning that the
template drops, and knew no weight but `"weight": 0`.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError

from ds_toolkit.data.chats import IS_LEARNT, is_chat
from ds_toolkit.data.examples import IGNORED, Chat, Shape
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, structured
from ds_toolkit.errors import first_line
from ds_toolkit.tasks.chat import Encoded

_UNREAD = ("loss_weight", "train", "training", "loss", "loss_scale")


def released_shape(shape: Shape) -> Shape:
    """The shape, with turns that have only the weights and the reasoning that were read then."""

    def as_read(stored: Any) -> Any:
        if not isinstance(stored, dict):
            return stored
        turn = {key: value for key, value in by_plain_name(stored).items() if key not in _UNREAD}
        # These went to the template under their own names.
        kept = {key: turn.pop(key) for key in ("reasoning", "thinking") if turn.get(key) is not None}
        return turn | {"weight": 0 if turn.get("weight") == 0 else None, "as_stored": kept}

    def build(fields: Fields) -> Any:
        chats = {name: [*map(as_read, structured(value))] for name, value in fields.items() if is_chat(value)}
        return shape.build(fields | {name: turns for name, turns in chats.items() if name != "tools"})

    return replace(shape, description=f"{shape.description}, as first released", build=build)


def encode_as_released(tokenizer: Any, chat: Chat) -> Encoded:
    turns = [turn | turn.get("as_stored", {}) for turn in chat.messages]

    def render(messages: list[Fields], cue: bool = False) -> str:
        try:
            return str(tokenizer.apply_chat_template(messages, chat.tools, tokenize=False, add_generation_prompt=cue))
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRowError(f"the chat template refuses it ({first_line(error)}). Correct the turns") from None

    markers = {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    markers |= {tokenizer.eos_token_id: tokenizer.eos_token} if tokenizer.eos_token else {}
    is_answered = turns[-1]["role"] == "assistant"
    text = render(turns, cue=not is_answered)
    answers = [
        _answer_span(render, turns[: at + 1], text, "|".join(map(re.escape, markers.values())))
        for at, turn in enumerate(turns)
        if turn["role"] == "assistant" and at >= chat.first_learnt and turn.get(IS_LEARNT, True)
    ]
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens = found["input_ids"]
    labels = [
        token if any(first < end and last > start for start, end in answers) else IGNORED
        for token, (first, last) in zip(tokens, found["offset_mapping"], strict=True)
    ]
    length = max((at + 1 for at, label in enumerate(labels) if label != IGNORED), default=0)
    if is_answered and length and labels[length - 1] not in markers and tokenizer.eos_token:
        tokens, labels = ([*each[:length], tokenizer.eos_token_id] for each in (tokens, labels))
    return Encoded(tokens, labels, labels)


def _answer_span(render: Callable[..., str], turns: list[Fields], text: str, marker: str) -> tuple[int, int]:
    """Where the last of these turns, with the marker that closes it, lies in the whole conversation's text."""
    before, through = render(turns[:-1], cue=True), render(turns).rstrip()
    start = next((at for at, pair in enumerate(zip(before, text, strict=False)) if pair[0] != pair[1]), len(before))
    content = turns[-1]["content"].strip()
    if text.startswith(through) and content in through[start:]:
        return start, len(through)
    content = content.rpartition("</think>")[2].strip()
    found, calls = text.find(content, start), turns[-1].get("tool_calls")
    if found < 0 or not (content or calls):
        raise BadRowError("the chat template rewrites an answer, which then cannot be found. Give tokenised rows")
    end = found + len(content)
    if calls:
        last = re.findall(marker, through)[-1:] or ["\n"]
        end = text.find(last[0], max(end, text.find(calls[-1]["function"]["name"], end)))
        return found, len(text) if end < 0 else end + len(last[0])
    closing = re.match(rf"\s*({marker})", text[end:])
    return found, end + (closing.end() if closing else 0)
