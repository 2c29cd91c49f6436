"""Keeping a user's text from becoming a control token, such as the one that ends a turn.

A tokenizer takes `<|im_end|>` for that token wherever it is spelt. So in the user's text each such spelling is hidden
behind an alias of private-use characters, and the template writes the real ones around it. The two then change
places, and a twin of the tokenizer reads the text: it knows the control tokens by their aliases, and spells the rest.
An alias is as long as its token, so no offset moves.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.schemas.chats import IMAGE_FILES

Span = tuple[int, int]
SPELT = "A token that ends a turn or a text is spelt out in {rows}, and is read as ordinary text there."
_FIRST_ALIAS = 0xF0000


class Delimiters:
    """The control tokens that a user's text must not become."""

    def __init__(self, tokenizer: Any, tokens: Iterable[str | None]) -> None:
        self.tokenizer = tokenizer
        longest_first = sorted({token for token in tokens if token}, key=lambda token: (-len(token), token))
        self._aliases = {token: chr(_FIRST_ALIAS + at) * len(token) for at, token in enumerate(longest_first)}
        self._partners = self._aliases | {alias: token for token, alias in self._aliases.items()}
        self._token = _any_of(self._aliases)
        self._token_or_alias = _any_of(self._partners)

    def hidden(self, value: Any) -> Any:
        """A text, or a structure of texts, with an alias for each control token that it spells."""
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
        """The tokens of a text with aliases, and where each token lies in it. No start or end token is added."""
        swapped = self._token_or_alias.sub(lambda found: self._partners[found[0]], text)
        encoding = self._twin.encode(swapped, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    @cached_property
    def _twin(self) -> Any:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise BadRowError("it spells a token that ends a text, which this tokenizer cannot read as text. Remove it")
        stored = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for added in stored["added_tokens"]:
            added["content"] = self._aliases.get(added["content"], added["content"])
        vocabulary = stored["model"]["vocab"]
        if isinstance(vocabulary, dict):
            stored["model"]["vocab"] = {self._aliases.get(token, token): at for token, at in vocabulary.items()}
        else:
            stored["model"]["vocab"] = [[self._aliases.get(token, token), score] for token, score in vocabulary]
        # GPT-2's end token is its unknown token too.
        if unknown := stored["model"].get("unk_token"):
            stored["model"]["unk_token"] = self._aliases.get(unknown, unknown)
        return Tokenizer.from_str(json.dumps(stored))


class EndToken(Delimiters):
    """The end-of-text token, which an answer without a chat template must not become in its middle."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, [tokenizer.eos_token])

    def stripped_from(self, text: str) -> str:
        return without_ending(text, [self.tokenizer.eos_token])

    def is_inside(self, answer: str) -> bool:
        """Whether an answer spells the end token before its end."""
        end = self.tokenizer.eos_token
        return bool(end) and end in self.stripped_from(answer)

    def tokens_as_text(self, answer: str) -> list[int]:
        """An answer's tokens, in which the end token's spelling is ordinary text."""
        return self.tokenised(self.hidden(answer))[0]


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    # The last alternative never matches, which keeps an empty list from matching everywhere.
    return re.compile("|".join([*map(re.escape, texts), "(?!)"]))


def without_ending(text: str, endings: Iterable[str | None]) -> str:
    """The text without the end tokens that a user has put after it, and without any whitespace after those."""
    tokens = [ending for ending in endings if ending]
    while ending := next((token for token in tokens if text.rstrip().endswith(token)), None):
        text = text.rstrip().removesuffix(ending)
    return text
