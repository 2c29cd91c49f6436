"""Read tool calls from a model's tokens, and build the tokens that it sees after the tools have answered."""

import json
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from ds_toolkit.compat.transformers.generation import known_response_templates
from ds_toolkit.data.examples import IGNORED, Chat
from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.schemas.chats import turn
from ds_toolkit.errors import UserError
from ds_toolkit.tokenize.answer_spans import ANSWER, QUESTION, TOOL_RESULT
from ds_toolkit.tokenize.decoder import DecoderEncoder


class Reading(NamedTuple):
    """An assistant's turn as a message. If its call could not be read, the message has the whole turn as its text."""

    message: Fields
    is_malformed: bool = False


class ToolChat:
    """Converts between an episode's tokens and its messages, with the tokenizer's chat and response templates."""

    def __init__(self, encoder: DecoderEncoder, schemas: list[Any]) -> None:
        self.encoder, self.schemas = encoder, schemas

    def choose_response_template(self) -> None:
        """Give the tokenizer a response template that reads back a call as the chat template writes it.

        The tokenizer's own is tried first, and then those that transformers knows. Refuse the model if none does.
        """
        tokenizer, function = self.encoder.tokenizer, {"name": "tool", "arguments": {"key": "some words"}}
        call = turn("assistant", "") | {"tool_calls": [_numbered(function, 1)]}
        try:
            encoded = self.encoder.sequences.chats.encode(Chat([QUESTION, call], self.schemas))[-1]
            self.prompt([QUESTION, call, TOOL_RESULT])
        except BadRowError:
            raise UserError(
                "The chat template cannot write tools, their calls and their results. Use a model that calls tools, "
                "or teach it a template that does, with --chat_template."
            ) from None
        learnt = [index for index, label in enumerate(encoded.answers) if label != IGNORED]
        context, tokens = encoded.tokens[: learnt[0]], encoded.tokens[learnt[0] : learnt[-1] + 1]
        for template in filter(None, [tokenizer.response_template, *known_response_templates()]):
            if self._parsed(template, context, tokens, 1).get("tool_calls") == call["tool_calls"]:
                tokenizer.response_template = template
                return
        raise UserError(
            f"This model writes a tool call as {self.encoder.spell(tokens)!r}, and no known response template reads "
            'that. Add a "response_template" to its tokenizer_config.json, or give another --chat_template.'
        )

    def read(self, context: list[int], tokens: list[int], text: str, first_number: int) -> Reading:
        """Parse the `tokens` that were sampled after `context`, whose `text` is used if they cannot be parsed.

        Calls get ids, which count up from `first_number`.
        """
        message = self._parsed(self.encoder.tokenizer.response_template, context, tokens, first_number)
        return Reading(message) if message else Reading(turn("assistant", text), is_malformed=True)

    def _parsed(self, template: Any, context: list[int], tokens: list[int], first_number: int) -> Fields:
        """Return the turn as a message, or an empty dict if it is malformed."""
        # Each of transformers' content parsers has errors of its own, and a model can write anything.
        with suppress(Exception):
            parsed = self.encoder.tokenizer.parse_response(tokens, template, prefix=context, tools=self.schemas)
            message = turn("assistant", "") | {key: value for key, value in parsed.items() if value}
            # This refuses what a tokenizer or a JSON file cannot hold, such as a lone surrogate.
            json.dumps(message, ensure_ascii=False, allow_nan=False).encode()
            if calls := message.get("tool_calls"):
                calls = calls if isinstance(calls, list) else [calls]
                message["tool_calls"] = [_numbered(call["function"], n) for n, call in enumerate(calls, first_number)]
            return message
        return {}

    @cached_property
    def error_role(self) -> str:
        """Who tells the model that its call was malformed. Some templates allow a tool's turn only after a call."""
        try:
            self.prompt([QUESTION, ANSWER, turn("tool", "Error")])
        except BadRowError:
            return "user"
        return "tool"

    def prompt(self, messages: list[Fields]) -> list[int]:
        """Tokenise messages with the generation prompt after them, as a server would."""
        return self.encoder.sequences.of(Chat(messages, self.schemas, len(messages)))[-1].encoded.tokens

    def next_context(self, earlier: list[int], messages: list[Fields], ends: frozenset[int]) -> list[int]:
        """Return the prompt for `messages`, keeping the tokens of `earlier` for as many turns as have the same text.

        `earlier` is the episode's text so far, with the tokens that were really sampled. Tokenising that text again may
        split it differently. From the first turn that the template rewrites, the template's tokens are used.
        """
        fresh, spell = self.prompt(messages), self.encoder.spell

        def turns(tokens: list[int]) -> list[slice]:
            cuts = [count for count, token in enumerate(tokens, start=1) if token in ends]
            return [slice(*pair) for pair in pairwise([0, *cuts])]

        kept = replaced = 0
        for old, new in zip(turns(earlier), turns(fresh), strict=False):
            if earlier[old] != fresh[new] and spell(earlier[old]) != spell(fresh[new]):
                break
            kept, replaced = old.stop, new.stop
        return earlier[:kept] + fresh[replaced:]


def _numbered(function: Any, number: int) -> Fields:
    name, arguments = function["name"], function.get("arguments") or {}
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError("A call has a name and named arguments.")
    # Mistral's templates require an id of nine letters and digits.
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
