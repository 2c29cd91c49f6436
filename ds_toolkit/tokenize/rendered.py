"""Recognises text that a chat template has already rendered, so that the template is not applied to it again."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.schemas.chats import turn
from ds_toolkit.tokenize.answer_spans import ANSWER, common_length
from ds_toolkit.tokenize.chat_template import MARK, Renderer

RENDERED = "The chat template's own markers are in {rows}, so the template is not applied there again."
# For a template without special tokens, this many leading characters identify its output.
_OPENING_LENGTH = 5


@dataclass(frozen=True)
class RenderedText:
    """Recognises text that a given chat template has already rendered, by strings that the template always writes."""

    # The tokenizer's BOS token, and whether the template's output begins with it.
    start: str
    writes_start: bool
    # A rendered conversation begins with one of these strings.
    openings: tuple[str, ...]
    # The text that the template writes between a question and its answer.
    answer_prefix: str

    @classmethod
    def of(cls, render: Renderer, delimiters: Collection[str]) -> "RenderedText":
        start, question = render.tokenizer.bos_token or "", turn("user", MARK)
        # If the template cannot render a question and an answer, no text is recognised as rendered.
        with suppress(BadRowError):
            render = render.suited_to([question, ANSWER])
            before, _, asking = render.prompt([question]).partition(MARK)
            answer_prefix = asking[: common_length(asking, render([question, ANSWER]).partition(MARK)[2])]
            opening = before.removeprefix(start).lstrip()[:_OPENING_LENGTH]
            openings = tuple(filter(None, (opening, *delimiters)))
            return cls(start, bool(start) and before.startswith(start), openings, answer_prefix)
        return cls(start, False, (), "")

    def matches(self, text: str) -> bool:
        """Return whether a text begins like the chat template's output, and has the text that introduces an answer."""
        answer_prefix = self.answer_prefix.strip()
        return bool(answer_prefix) and text.lstrip().startswith(self.openings) and answer_prefix in text

    def as_served(self, text: str) -> str:
        """Repair a chat that a data file stores as rendered text, to match what an inference server would render.

        Two things may be missing from the stored text, and are restored: the BOS token, if the template writes one, and
        the whitespace at the end of a final generation prompt.
        """
        if self.writes_start:
            text = self.start + text.lstrip().removeprefix(self.start)
        if text.endswith(self.answer_prefix.strip()):
            text += self.answer_prefix[len(self.answer_prefix.rstrip()) :]
        return text
