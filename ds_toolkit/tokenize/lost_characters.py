"""Finds the characters that do not survive tokenising and decoding, such as those that become `<unk>`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ds_toolkit.data.examples import Chat, Example, Judged, Pair, Preference, Prompted, Text
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.schemas.chats import IMAGE, REASONING
from ds_toolkit.errors import UserError
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.text import first_few

_NAMED_CHARACTERS = 8
# Many tokenizers keep a single space but collapse repeated spaces. A space among a row's `lost` characters means that
# repeated spaces were collapsed.
_SPACES = "  "


class Alphabet:
    """Finds the characters that do not survive tokenising and decoding. Each distinct character is tested once."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._tried, self._lost, self._unknown = {IMAGE}, set[str](), set[str]()

    def marked(self, rows: list[Row], example: Example) -> list[Row]:
        """Return an example's tokenised `rows`, annotated with the characters that tokenising and decoding lose.

        Each row's "lost" entry lists all such characters. Its "unknown" entry lists only the characters in answers that
        become the unknown token. If no character is lost, the rows are returned unchanged.
        """
        lost, unknown = set[str](), set[str]()
        for text, is_answer in _texts_of(example):
            in_text = self._lost_in(text)
            lost |= in_text
            if is_answer:
                unknown |= in_text & self._unknown
        if not lost:
            return rows
        return [row | {"lost": "".join(sorted(lost)), "unknown": "".join(sorted(unknown))} for row in rows]

    def _lost_in(self, text: str) -> set[str]:
        characters = set(text) - {" "} | ({" "} if _SPACES in text else set())
        for character in characters - self._tried:
            self._test_character(character)
        if not (suspects := characters & self._lost):
            return suspects
        # Check in context: a character that is lost by itself may survive as part of an added token.
        counts, decoded = Counter(text), Counter(self._round_trip(text)[0])
        return {char for char in suspects if char == " " or decoded[char] < counts[char]}

    def _test_character(self, character: str) -> None:
        self._tried.add(character)
        spelling = _SPACES if character == " " else character
        decoded, has_unknown = self._round_trip(f"1{spelling}1")
        if has_unknown or spelling not in decoded:
            self._lost.add(character)
        if has_unknown:
            self._unknown.add(character)

    def _round_trip(self, text: str) -> tuple[str, bool]:
        """Tokenise and decode a text. Return the decoded text, and whether any token was the unknown token."""
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        known = [token for token in tokens if token != self.tokenizer.unk_token_id]
        return self.tokenizer.decode(known, clean_up_tokenization_spaces=False), len(known) < len(tokens)


def _texts_of(example: Example) -> Iterator[tuple[str, bool]]:
    """Yield each text of an example, with whether it is an answer."""
    match example:
        case Text(text):
            yield text, False
        case Pair(source, target):
            yield from ((source, False), (target or "", True))
        case Chat(messages):
            for turn in messages:
                yield turn.get(REASONING, "") + turn["content"], turn["role"] == "assistant"
        case Preference(chosen, rejected):
            yield from (*_texts_of(chosen), *_texts_of(rejected))
        case Judged(inner) | Prompted(inner):
            yield from _texts_of(inner)


def refuse_unknown_tokens(rows: Rows) -> None:
    """Refuse the data if more than half of the rows have the unknown token in their answer."""
    if not any(rows.distinct("unknown")):
        return
    unknown = rows.values("unknown")
    if 2 * (damaged := sum(map(bool, unknown))) > len(rows):
        raise UserError(
            f"{damaged:,} of the {len(rows):,} answers in {rows.source.name} have characters that the tokenizer lacks "
            f"({_most_common_characters(unknown)}), so the model would learn to write its unknown token. Add them "
            "with --add_tokens, or use a model whose tokenizer has them."
        )


def _most_common_characters(characters_by_row: list[str | None]) -> str:
    """List the characters that the tokenizer loses, for a message. Characters that occur in more rows come first."""
    counts = Counter(character for characters in characters_by_row for character in characters or "")
    commonest = sorted(counts, key=lambda character: (-counts[character], character))
    return first_few(["repeated spaces" if char == " " else repr(char) for char in commonest], _NAMED_CHARACTERS)


def note_lost_characters(rows: Rows) -> None:
    """Tell the user which characters the tokenizer loses, and in which rows."""
    if any(rows.distinct("lost")):
        lost = rows.values("lost")
        affected = rows.counted_at(np.array([*map(bool, lost)]))
        notify(
            f"The tokenizer changes or loses characters in {affected}: {_most_common_characters(lost)}. To keep a "
            "character, name it in --add_tokens."
        )
