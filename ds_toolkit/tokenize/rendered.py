"""Recognising text that a chat template has written already, which must not go through the template again."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.schemas.chats import turn
from ds_toolkit.tokenize.chat_template import MARK, Renderer

RENDERED = "The chat template's own markers are in {rows}, so the template is not applied there again."
# Of a template without special tokens, this many first characters tell its text from another.
_OPENING_LENGTH = 5


@dataclass(frozen=True)
class RenderedText:
    """What a template's text looks like."""

    # The tokenizer's start token, and whether the template begins with it.
    start: str
    writes_start: bool
    # One of these begins a conversation.
    openings: tuple[str, ...]
    # What stands between a question and its answer.
    cue: str

    @classmethod
    def of(cls, render: Renderer, delimiters: Collection[str]) -> "RenderedText":
        start, question = render.tokenizer.bos_token or "", turn("user", MARK)
        # A template that cannot write a question and its answer has no text to recognise.
        with suppress(BadRowError):
            render = render.suited_to([question, turn("assistant", "Answer")])
            before, _, asking = render([question], cue=True).partition(MARK)
            answered = render([question, turn("assistant", "Answer")]).partition(MARK)[2]
            cue = os.path.commonprefix([asking, answered])  # noqa: RUF071 (these are texts)
            opening = before.removeprefix(start).lstrip()[:_OPENING_LENGTH]
            openings = tuple(filter(None, (opening, *delimiters)))
            return cls(start, bool(start) and before.startswith(start), openings, cue)
        return cls(start, False, (), "")

    def matches(self, text: str) -> bool:
        """Whether the text begins as a conversation does, and has a question that leads to an answer."""
        cue = self.cue.strip()
        return bool(cue) and text.lstrip().startswith(self.openings) and cue in text

    def as_served(self, text: str) -> str:
        """The text with the start token that the template writes, and with any cue at its end whole."""
        if self.writes_start:
            text = self.start + text.lstrip().removeprefix(self.start)
        if text.endswith(self.cue.strip()):
            text += self.cue[len(self.cue.rstrip()) :]
        return text
