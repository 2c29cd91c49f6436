"""Writing a conversation through a chat template, in the form that the template understands."""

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

# For a base model. Each turn ends with the end token, so that the model learns to stop.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for turn in messages %}{{ turn.role | capitalize }}:{{ '\\n' }}{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ eos_token if turn.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)
ANOTHER_TEMPLATE = "Give one that can as --chat_template"
# Stands for a turn's text, to find where a template puts it.
MARK = "\ue000mark\ue001"
_OWN_MARK = re.compile(r"mark\d+kram")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Renderer:
    """A chat template, with a row's tools and the form in which it gets the turns."""

    tokenizer: Any
    variables: dict[str, Any] = field(default_factory=dict)
    tools: list[Any] | None = None
    # Templates for images want a list of parts. Some want a call's arguments as JSON, or no text at all beside it.
    wants_parts: bool = False
    wants_json: bool = False
    omits_blank: bool = False
    # For a template that knows nothing of images, what stands for one in the text.
    placeholder: str | None = None
    # In place of the tokenizer's template, and of today's date in it.
    template: str | dict[str, str] | None = None
    date: str | None = None

    def __call__(self, turns: list[Fields], cue: bool = False) -> str:
        """The text of these turns, and with `cue` what prompts the next answer."""
        options = self.variables | {"tools": self.tools, "tokenize": False, "add_generation_prompt": cue}
        try:
            messages = [*map(self.message, turns)]
            return str(self.tokenizer.apply_chat_template(messages, chat_template=self._template(), **options))
        except (TemplateError, TypeError, ValueError, IndexError) as error:
            raise BadRowError(
                f"the chat template refuses it ({first_line(error)}). Correct the turns, or give another "
                "--chat_template"
            ) from None

    def _template(self) -> str:
        if isinstance(self.template, dict):
            return self.template["default"]
        template: str = self.template or self.tokenizer.get_chat_template(tools=self.tools)
        return _dated(template, self.date) if self.date else template

    def message(self, turn: Fields) -> Fields:
        """A turn in the form that the template takes."""
        message = {key: value for key, value in turn.items() if key not in (IS_LEARNT, IMAGE_FILES)}
        if REASONING in turn:
            message |= dict.fromkeys(("reasoning", "thinking"), turn[REASONING])
        text = message["content"] = turn["content"].replace(IMAGE, self.placeholder or IMAGE)
        if IMAGE_FILES in turn and IMAGE in text:
            parts = filter(None, re.split(f"({IMAGE})", text))
            message["content"] = [
                {"type": "image"} if each == IMAGE else {"type": "text", "text": each} for each in parts
            ]
        elif self.wants_parts:
            message["content"] = [{"type": "text", "text": text}]
        if "tool_calls" in turn and self.wants_json:
            message["tool_calls"] = [call | {"function": _as_json(call["function"])} for call in turn["tool_calls"]]
        if "tool_calls" in turn and self.omits_blank and not turn["content"]:
            del message["content"]
        return message

    def suited_to(self, turns: list[Fields]) -> "Renderer":
        """The renderer that writes all of these turns. Templates leave out what they do not know, without a word."""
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
            # A template that knows nothing of tools complains of something else, such as the order of the roles.
            self.suited_to(plain)
            reason = str(problems[0]).partition("(")[2].rpartition(")")[0]
            raise BadRowError(f"the chat template cannot write these tool turns ({reason}). {ANOTHER_TEMPLATE}")
        raise problems[0]

    def _omissions(self, turns: list[Fields]) -> Iterator[str]:
        """Name what is missing from the text, with a mark in each place, since a row's own words may recur."""
        marks, marked = dict[str, str](), []

        def mark(what: str) -> str:
            marks[word := f"mark{len(marks)}kram"] = what
            return word

        for turn in turns:
            role, changes = turn["role"], dict[str, Any]()
            if "tool_calls" in turn:
                calls = [
                    {"name": call["function"]["name"], "arguments": {"key": mark("tool turns")}}
                    for call in turn["tool_calls"]
                ]
                changes["tool_calls"] = [
                    call | {"function": own} for call, own in zip(turn["tool_calls"], calls, strict=True)
                ]
            if turn["content"].strip():
                what = "text beside a tool call" if changes else f"{role} turns"
                changes["content"] = mark(what)
            marked.append(turn | changes)
        text = self(marked, cue=turns[-1]["role"] != "assistant")
        missing = marks.keys() - _OWN_MARK.findall(text)
        # Some write the system turn only where an answer is due, and an answer's text only while it is the last.
        for at in (at for at, turn in enumerate(turns) if turn["role"] == "assistant" and at):
            if not missing:
                break
            text += (earlier := self(marked[:at], cue=True) + self(marked[: at + 1]))
            missing -= set(_OWN_MARK.findall(earlier))
        yield from (what for word, what in marks.items() if word in missing)
        if re.search(r"'(key|text)': 'mark\d+kram'", text):
            yield "a turn but as Python prints it"


def writes_date(tokenizer: Any) -> bool:
    return "strftime_now" in str(getattr(tokenizer, "chat_template", None))


@cache
def _dated(template: str, date: str) -> str:
    """The template with this date wherever it asks for today's. transformers passes no function to a template."""
    try:
        day = datetime.fromisoformat(date)
    except ValueError:
        raise UserError(f"--template_date is {date!r}. Give a date such as 2026-12-31.") from None
    return _TODAY.sub(lambda call: jinja_literal(day.strftime(call[2])), template)


def jinja_literal(value: Any) -> str:
    """A JSON value as Jinja's source, in which a user's text is only ever a string."""
    if isinstance(value, list):
        return f"[{', '.join(map(jinja_literal, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{jinja_literal(key)}: {jinja_literal(item)}' for key, item in value.items())} }}"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _as_json(function: Fields) -> Fields:
    arguments = function["arguments"]
    return (
        function if isinstance(arguments, str) else function | {"arguments": json.dumps(arguments, ensure_ascii=False)}
    )
