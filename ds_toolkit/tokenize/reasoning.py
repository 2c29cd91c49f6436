"""An answer's reasoning, which a turn holds in a field of its own or in its text, between `<think>` tags."""

import re

from ds_toolkit.data.fields import Fields
from ds_toolkit.data.schemas.chats import REASONING

THINK_START, THINK_END = "<think>", "</think>"
# The opening tag is often the prompt's, and so not stored with the answer.
_INLINE_REASONING = re.compile(rf"\s*(?:{THINK_START})?(.*?){THINK_END}\s*(.*)", re.DOTALL)
THINKING_MODE = {"enable_thinking": True, "thinking": True}


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK_START)


def with_reasoning_apart(reply: Fields) -> Fields:
    inline = _INLINE_REASONING.fullmatch(reply["content"]) if THINK_END in reply["content"] else None
    if reply["role"] != "assistant" or not inline:
        return reply
    return ({REASONING: inline[1].strip()} if inline[1].strip() else {}) | reply | {"content": inline[2]}


def with_reasoning_inline(reply: Fields) -> Fields:
    plain = {key: value for key, value in reply.items() if key != REASONING}
    if REASONING not in reply or THINK_END in reply["content"]:
        return plain
    return plain | {"content": f"{THINK_START}\n{reply[REASONING].strip()}\n{THINK_END}\n\n{reply['content']}"}


def reasoning_of(reply: Fields) -> str:
    return str(with_reasoning_apart(reply).get(REASONING, "")).strip()
