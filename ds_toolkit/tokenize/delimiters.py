"""Keeps a user's text from being tokenised as a control token, such as the token that ends a turn.

A tokenizer turns the text `<|im_end|>` into that control token wherever it occurs. Three steps prevent this:

1. Each such string in the user's text is replaced by an alias, made of private-use characters.
2. The chat template renders the turns, and writes the real control tokens around them.
3. Aliases and control tokens are swapped, so the user's strings are back and the template's tokens are aliases.

A modified copy of the tokenizer then reads the result. The copy knows the control tokens only by their aliases, so it
tokenises the user's strings as ordinary text. An alias has as many characters as its token, so all character offsets
stay valid.
"""

import json
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.schemas.chats import IMAGE_FILES

Span = tuple[int, int]
LITERAL_CONTROL_TOKEN = "A token that ends a turn or a text is spelt out in {rows}, and is read as ordinary text there."
_FIRST_ALIAS = 0xF0000


class Delimiters:
    """Makes a tokenizer read control tokens, such as `<|im_end|>`, as ordinary text where a user has typed them."""

    def __init__(self, tokenizer: Any, tokens: Iterable[str | None]) -> None:
        self.tokenizer = tokenizer
        longest_first = sorted({token for token in tokens if token}, key=lambda token: (-len(token), token))
        self._aliases = {token: chr(_FIRST_ALIAS + index) * len(token) for index, token in enumerate(longest_first)}
        self._swaps = self._aliases | {alias: token for token, alias in self._aliases.items()}
        self._token = _any_of(self._aliases)
        self._token_or_alias = _any_of(self._swaps)

    def hidden(self, value: Any) -> Any:
        """Replace the text of each control token with an equally long alias of private-use characters.

        `value` is a string, or nested lists and dicts of strings.
        """
        if isinstance(value, str):
            return self._token.sub(lambda found: self._aliases[found[0]], value)
        if isinstance(value, list):
            return [self.hidden(item) for item in value]
        if isinstance(value, dict):
            return {self.hidden(key): item if key == IMAGE_FILES else self.hidden(item) for key, item in value.items()}
        return value

    def has_aliases(self, text: str) -> bool:
        return not text.isascii() and any(alias in text for alias in self._aliases.values())

    def tokenised(self, text: str) -> tuple[list[int], list[Span]]:
        """Tokenise a rendered chat, and return the token ids and their character offsets. No BOS or EOS token is added.

        Control tokens that a user typed, such as `<|im_end|>`, must have been replaced with aliases by the method
        `hidden`. They are restored, and tokenised as ordinary text. The control tokens that the template wrote get
        their usual ids.
        """
        swapped = self._token_or_alias.sub(lambda found: self._swaps[found[0]], text)
        encoding = self._aliased_tokenizer.encode(swapped, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    @cached_property
    def _aliased_tokenizer(self) -> Any:
        """A copy of the backend tokenizer in which each control token is renamed to a string of private-use characters.

        The copy therefore reads a control token's usual spelling as ordinary text.
        """
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise BadRowError(
                "its text contains an end token, which this tokenizer cannot read as ordinary text. Remove the token"
            )
        stored = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for added in stored["added_tokens"]:
            added["content"] = self._aliases.get(added["content"], added["content"])
        vocabulary = stored["model"]["vocab"]
        if isinstance(vocabulary, dict):
            stored["model"]["vocab"] = {self._aliases.get(token, token): index for token, index in vocabulary.items()}
        else:
            stored["model"]["vocab"] = [[self._aliases.get(token, token), score] for token, score in vocabulary]
        # GPT-2's EOS token is also its unknown token.
        if unknown := stored["model"].get("unk_token"):
            stored["model"]["unk_token"] = self._aliases.get(unknown, unknown)
        return Tokenizer.from_str(json.dumps(stored))


class EndToken(Delimiters):
    """Handles the text of the EOS token, such as `</s>`, in an answer that is tokenised without a chat template.

    In the middle of an answer, that text is tokenised as ordinary text, because a real EOS token would teach the model
    to stop there.
    """

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, [tokenizer.eos_token])

    def stripped_from(self, text: str) -> str:
        return without_ending(text, [self.tokenizer.eos_token])

    def is_inside(self, answer: str) -> bool:
        """Return whether an answer contains the text of the EOS token anywhere before its end."""
        end = self.tokenizer.eos_token
        return bool(end) and end in self.stripped_from(answer)

    def tokens_as_text(self, answer: str) -> list[int]:
        """Tokenise an answer, treating the text of the EOS token as ordinary text."""
        return self.tokenised(self.hidden(answer))[0]


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    # The last alternative never matches. Without it, the pattern for an empty list would match everywhere.
    return re.compile("|".join([*map(re.escape, texts), "(?!)"]))


def without_ending(text: str, endings: Collection[str | None]) -> str:
    """Strip the end tokens that a user has put at the end of a text, and any whitespace after them."""
    while ending := next((token for token in endings if token and text.rstrip().endswith(token)), None):
        text = text.rstrip().removesuffix(ending)
    return text
