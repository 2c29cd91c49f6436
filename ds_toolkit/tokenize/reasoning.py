"""Moves an answer's reasoning between a turn's "reasoning_content" key and `<think>` tags in the turn's text."""

import re

from ds_toolkit.data.fields import Fields
from ds_toolkit.data.schemas.chats import REASONING

THINK_START, THINK_END = "<think>", "</think>"
# The opening tag is optional, because it often belongs to the generation prompt and is not stored with the answer.
_INLINE_REASONING = re.compile(rf"\s*(?:{THINK_START})?(.*?){THINK_END}\s*(.*)", re.DOTALL)
# The template variables that turn thinking on.
THINKING_MODE = {"enable_thinking": True, "thinking": True}


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK_START)


def _split_content(turn: Fields) -> tuple[str, str]:
    """Split an assistant turn's text into the reasoning in `<think>` tags and the answer after it.

    For any other turn, the reasoning is empty.
    """
    may_reason = turn["role"] == "assistant" and THINK_END in turn["content"]
    inline = _INLINE_REASONING.fullmatch(turn["content"]) if may_reason else None
    return (inline[1].strip(), inline[2]) if inline else ("", turn["content"])


def answer_of(turn: Fields) -> str:
    """Return a turn's text without its reasoning."""
    return _split_content(turn)[1]


def reasoning_of(turn: Fields) -> str:
    """Return a turn's reasoning: its "reasoning_content", or else the part of its text in `<think>` tags."""
    return str(turn.get(REASONING) or _split_content(turn)[0]).strip()


def with_reasoning_apart(turn: Fields) -> Fields:
    """Move the reasoning in `<think>` tags out of a turn's text, and into its "reasoning_content" key.

    If that key has other reasoning already, both are kept.
    """
    (inline, answer), reasoning = _split_content(turn), turn.get(REASONING, "")
    if inline not in reasoning:
        reasoning = inline if reasoning.strip() in inline else f"{reasoning.strip()}\n\n{inline}"
    return turn | {"content": answer} | ({REASONING: reasoning} if reasoning else {})


def with_reasoning_inline(turn: Fields) -> Fields:
    """Move a turn's "reasoning_content" to the start of its text, in `<think>` tags.

    If the text has other reasoning already, both are kept.
    """
    plain = {key: value for key, value in turn.items() if key != REASONING}
    if REASONING not in turn or (THINK_END in turn["content"] and reasoning_of(turn) in _split_content(turn)[0]):
        return plain
    apart = with_reasoning_apart(turn)
    return plain | {"content": f"{THINK_START}\n{reasoning_of(apart)}\n{THINK_END}\n\n{apart['content']}"}
