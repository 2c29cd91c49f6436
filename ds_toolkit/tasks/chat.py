"""A conversation through the model's chat template, with labels on the assistant's turns."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from jinja2 import TemplateError

from ds_toolkit.data.examples import IGNORED, Chat
from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.errors import UserError, first_line

# For a base model. Each turn ends with the end token, so that the model learns to stop.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for turn in messages %}{{ turn.role | capitalize }}:{{ '\\n' }}{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ eos_token if turn.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)
Render = Callable[..., str]


def encode_chat(tokenizer: Any, chat: Chat) -> tuple[list[int], list[int]]:
    """Tokens and labels. A conversation that ends with a question ends with the template's cue to answer."""
    if not tokenizer.chat_template:
        raise UserError("The tokenizer has no chat template. Use an instruct model, or give one with --chat_template.")
    messages, render = chat.messages, partial(_render, tokenizer, chat.tools)
    is_answered = messages[-1]["role"] == "assistant"
    text = render(messages, cue=not is_answered)
    _require_tool_turns(messages, text)
    answers = [
        _answer_span(tokenizer, render, messages[: index + 1], text)
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and index >= chat.first_learnt and message.get("weight") != 0
    ]
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    if "offset_mapping" not in encoding:
        raise UserError("This tokenizer cannot locate the answers in a chat. Give tokenised rows instead.")
    tokens: list[int] = encoding["input_ids"]
    labels = [
        token if any(first < end and last > start for start, end in answers) else IGNORED
        for token, (first, last) in zip(tokens, encoding["offset_mapping"], strict=True)
    ]
    learnt = [label for label in labels if label != IGNORED]
    if is_answered and learnt and learnt[-1] not in _marker_ids(tokenizer) and tokenizer.eos_token_id is not None:
        # The template closes a turn with no token of its own, so the model would never learn to stop.
        length = max(at for at, label in enumerate(labels) if label != IGNORED) + 1
        return [*tokens[:length], tokenizer.eos_token_id], [*labels[:length], tokenizer.eos_token_id]
    return tokens, labels


def _marker_ids(tokenizer: Any) -> set[int]:
    return {token for token, added in tokenizer.added_tokens_decoder.items() if added.special} | {
        tokenizer.eos_token_id
    }


def _require_tool_turns(messages: list[Fields], text: str) -> None:
    """Refuse tool calls that the template would drop.

    A template that knows nothing of tools drops their turns without a word.
    """
    for turn in messages:
        names = [call["function"]["name"] for call in turn.get("tool_calls", ())]
        # A template may quote a result, which changes all but its words.
        for word in (*names, *(re.findall(r"\w+", turn["content"], re.ASCII)[:1] if turn["role"] == "tool" else ())):
            if word not in text:
                raise BadRowError(
                    "the chat template leaves out its tool turns. Give one that has them as --chat_template"
                )


def _render(tokenizer: Any, tools: list[Any] | None, messages: list[Fields], cue: bool = False) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=cue))
    except (TemplateError, TypeError, ValueError) as error:
        raise BadRowError(f"the chat template refuses it ({first_line(error)}). Correct the turns") from None


def _answer_span(tokenizer: Any, render: Render, messages: list[Fields], text: str) -> tuple[int, int]:
    """Where the last of `messages`, with the marker that closes it, lies in the whole conversation's text."""
    before = render(messages[:-1], cue=True)
    start = next((at for at, pair in enumerate(zip(before, text, strict=False)) if pair[0] != pair[1]), len(before))
    through = render(messages).rstrip()
    content = messages[-1]["content"].strip()
    if text.startswith(through) and content in through[start:]:
        return start, len(through)
    # Some templates write a turn differently once others follow it; they drop its reasoning, say.
    content = content.rpartition("</think>")[2].strip()
    found, calls = text.find(content, start), messages[-1].get("tool_calls")
    if found < 0 or not (content or calls):
        raise BadRowError("the chat template rewrites an answer, which then cannot be found. Give tokenised rows")
    end = found + len(content)
    markers = tokenizer.convert_ids_to_tokens([token for token in _marker_ids(tokenizer) if token is not None])
    marker = "|".join(map(re.escape, markers))
    if calls:
        # The turn ends as it does when it is the last, some way after its last call.
        last = re.findall(marker, through)[-1:] or ["\n"]
        end = text.find(last[0], max(end, text.find(calls[-1]["function"]["name"], end)))
        return found, len(text) if end < 0 else end + len(last[0])
    closing = re.match(rf"\s*({marker})", text[end:])
    return found, end + (closing.end() if closing else 0)
