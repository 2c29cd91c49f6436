"""A conversation through the model's chat template, with labels on the assistant's turns."""

import re
from typing import Any

from jinja2 import TemplateError

from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.shapes import IGNORED
from ds_toolkit.errors import UserError, first_line


def encode_chat(tokenizer: Any, messages: list[Fields]) -> tuple[list[int], list[int]]:
    """Tokens and labels. A conversation that ends with a question ends with the template's cue to answer."""
    if not tokenizer.chat_template:
        raise UserError(
            "The rows are chat messages, but the tokenizer has no chat template. Use the model's instruct version, or "
            "give a Jinja file with --chat_template."
        )
    is_answered = messages[-1]["role"] == "assistant"
    text = _render(tokenizer, messages, cue=not is_answered)
    answers = [
        _answer_span(tokenizer, messages[: index + 1], text)
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and index > 0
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


def _render(tokenizer: Any, messages: list[Fields], cue: bool = False) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=cue))
    except TemplateError as error:
        raise BadRowError(f"the chat template refuses it ({first_line(error)}). Correct the turns") from None


def _answer_span(tokenizer: Any, messages: list[Fields], text: str) -> tuple[int, int]:
    """Where the last of `messages`, with the marker that closes it, lies in the whole conversation's text."""
    before = _render(tokenizer, messages[:-1], cue=True)
    start = next((at for at, pair in enumerate(zip(before, text, strict=False)) if pair[0] != pair[1]), len(before))
    through = _render(tokenizer, messages).rstrip()
    content = messages[-1]["content"].strip()
    if text.startswith(through) and content in through[start:]:
        return start, len(through)
    # Some templates write a turn differently once others follow it; they drop its reasoning, say.
    content = content.rpartition("</think>")[2].strip()
    found = text.find(content, start)
    if found < 0 or not content:
        raise BadRowError("the chat template rewrites an answer, which then cannot be found. Give tokenised rows")
    end = found + len(content)
    markers = tokenizer.convert_ids_to_tokens([token for token in _marker_ids(tokenizer) if token is not None])
    closing = re.match(r"\s*(" + "|".join(map(re.escape, markers)) + ")", text[end:])
    return found, end + (closing.end() if closing else 0)
