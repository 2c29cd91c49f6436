"""Renders a conversation with a chat template, after converting the turns to the form that the template expects."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache
from itertools import product
from typing import Any

from jinja2 import TemplateError

from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.schemas.chats import IMAGE, IMAGE_FILES, IS_LEARNT, REASONING
from ds_toolkit.errors import UserError, first_line

# The chat template for a base model. Each answer ends with the EOS token, so that the model learns to stop.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for turn in messages %}{{ turn.role | capitalize }}:{{ '\\n' }}{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ eos_token if turn.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)
ANOTHER_TEMPLATE = "Use --chat_template to give a template that can"
# Rendered in place of a turn's text, to find where the template puts that text.
MARK = "\ue000mark\ue001"
_NUMBERED_MARK = re.compile(r"mark\d+kram")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Renderer:
    """Renders chat turns as text with a chat template. It holds one row's tools, and the message format to use."""

    tokenizer: Any
    variables: dict[str, Any] = field(default_factory=dict)
    tools: list[Any] | None = None
    # The message format. `wants_parts`: the content is a list of parts, as vision templates expect. `wants_json`: the
    # arguments of a tool call are a JSON string. `omits_blank`: a tool call without text has no "content" key.
    wants_parts: bool = False
    wants_json: bool = False
    omits_blank: bool = False
    # The text to write for each image, if the template cannot render image parts itself.
    placeholder: str | None = None
    # A template to use instead of the tokenizer's, and a date for the template to write instead of today's.
    template: str | None = None
    date: str | None = None

    def __call__(self, turns: list[Fields], add_generation_prompt: bool = False) -> str:
        """Render these turns. With `add_generation_prompt`, append the text that prompts the next answer."""
        options = self.variables | {
            "tools": self.tools,
            "tokenize": False,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            messages = [*map(self.message, turns)]
            return str(self.tokenizer.apply_chat_template(messages, chat_template=self._template(), **options))
        except (TemplateError, TypeError, ValueError, IndexError) as error:
            raise BadRowError(
                f"the chat template refuses it ({first_line(error)}). Correct the turns, or give another "
                "--chat_template"
            ) from None

    def prompt(self, turns: list[Fields]) -> str:
        """Render these turns, followed by the generation prompt."""
        return self(turns, add_generation_prompt=True)

    def _template(self) -> str:
        template: str = self.template or self.tokenizer.get_chat_template(tools=self.tools)
        return _dated(template, self.date) if self.date else template

    def message(self, turn: Fields) -> Fields:
        """Convert a turn to the message format that the template expects."""
        message = {key: value for key, value in turn.items() if key not in (IS_LEARNT, IMAGE_FILES)}
        if REASONING in turn:
            message |= dict.fromkeys(("reasoning", "thinking"), turn[REASONING])
        text = message["content"] = turn["content"].replace(IMAGE, self.placeholder or IMAGE)
        if IMAGE_FILES in turn and IMAGE in text:
            parts = filter(None, re.split(f"({IMAGE})", text))
            message["content"] = [
                {"type": "image"} if part == IMAGE else {"type": "text", "text": part} for part in parts
            ]
        elif self.wants_parts:
            message["content"] = [{"type": "text", "text": text}]
        if "tool_calls" in turn and self.wants_json:
            message["tool_calls"] = [call | {"function": _as_json(call["function"])} for call in turn["tool_calls"]]
        if "tool_calls" in turn and self.omits_blank and not turn["content"]:
            del message["content"]
        return message

    def suited_to(self, turns: list[Fields]) -> "Renderer":
        """Return a copy of this renderer with a message format in which the template writes all of these turns.

        Templates differ in the format that they expect, such as content as a string or as a list of parts, and silently
        drop what they do not understand. So each format is tried in turn. If none works, raise `BadRowError`.
        """
        problems = []
        plain = [turn for turn in turns if turn["role"] != "tool" and "tool_calls" not in turn]
        for_calls = [False, True] if plain != turns else [False]
        for wants_parts, omits_blank, wants_json in product([False, True], for_calls, for_calls):
            renderer = replace(self, wants_parts=wants_parts, wants_json=wants_json, omits_blank=omits_blank)
            try:
                if lost := next(renderer._omissions(turns), None):
                    raise BadRowError(f"the chat template cannot write {lost}. {ANOTHER_TEMPLATE}")
                return renderer
            except BadRowError as problem:
                problems.append(problem)
        if plain and plain != turns and "cannot write" not in str(problems[0]):
            # A template without tool support fails with an unrelated error, such as one about the order of the roles.
            # If the other turns render, the tool turns are the cause.
            self.suited_to(plain)
            reason = str(problems[0]).partition("(")[2].rpartition(")")[0]
            raise BadRowError(f"the chat template cannot write these tool turns ({reason}). {ANOTHER_TEMPLATE}")
        raise problems[0]

    def _omissions(self, turns: list[Fields]) -> Iterator[str]:
        """Yield a description of each part of the turns that the chat template drops or garbles.

        The turns are rendered with a unique marker in place of each text, and the markers are looked for in the output.
        The real texts would not do, because the same words may occur more than once in a chat.
        """
        marks, marked = dict[str, str](), []

        def mark(what: str) -> str:
            marks[word := f"mark{len(marks)}kram"] = what
            return word

        for turn in turns:
            changes: Fields = {}
            if "tool_calls" in turn:
                changes["tool_calls"] = [
                    call | {"function": {"name": call["function"]["name"], "arguments": {"key": mark("tool turns")}}}
                    for call in turn["tool_calls"]
                ]
            if turn["content"].strip():
                changes["content"] = mark("text beside a tool call" if changes else f"{turn['role']} turns")
            marked.append(turn | changes)
        text = self(marked, add_generation_prompt=turns[-1]["role"] != "assistant")
        missing = marks.keys() - _NUMBERED_MARK.findall(text)
        # Some templates write the system turn only when an answer is due, or an answer's text only while it is the last
        # turn. So also render the chat up to each answer.
        for index in answer_indices(turns):
            if not missing:
                break
            text += (earlier := self.prompt(marked[:index]) + self(marked[: index + 1]))
            missing -= set(_NUMBERED_MARK.findall(earlier))
        yield from (what for word, what in marks.items() if word in missing)
        if re.search(r"'(key|text)': 'mark\d+kram'", text):
            yield "a turn, except as the repr of a Python object"


def answer_indices(turns: list[Fields]) -> list[int]:
    """Return the indices of the assistant turns. A chat's very first turn is left out, because it has no prompt."""
    return [index for index, turn in enumerate(turns) if turn["role"] == "assistant" and index]


def writes_date(tokenizer: Any) -> bool:
    """Return whether the tokenizer's chat template writes today's date."""
    return "strftime_now" in str(getattr(tokenizer, "chat_template", None))


@cache
def _dated(template: str, date: str) -> str:
    """Replace each `strftime_now` call in a template's source with `date`, formatted as the call asks.

    The source is edited because transformers offers no way to pass a function to a template.
    """
    try:
        day = datetime.fromisoformat(date)
    except ValueError:
        raise UserError(f"--template_date is {date!r}. Give a date such as 2026-12-31.") from None
    return _TODAY.sub(lambda call: jinja_literal(day.strftime(call[2])), template)


def jinja_literal(value: Any) -> str:
    """Return a JSON value as Jinja source code. A user's text always becomes a string literal, never code."""
    if isinstance(value, list):
        return f"[{', '.join(map(jinja_literal, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{jinja_literal(key)}: {jinja_literal(item)}' for key, item in value.items())} }}"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _as_json(function: Fields) -> Fields:
    if isinstance(function["arguments"], str):
        return function
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
