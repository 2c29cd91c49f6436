"""Divides a tokenised text into words, and into overlapping windows that each fit a model."""

import unicodedata
from collections.abc import Sequence

# Ranges of code points of the scripts without spaces between words, besides the wide characters of East Asia: Thai,
# Lao, Tibetan and Myanmar, and Khmer.
_UNSPACED = (range(0xE00, 0x10A0), range(0x1780, 0x1800))


def words_in(text: str, offsets: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the character ranges of a text's words, given those of its tokens.

    Tokens form one word where letters or digits meet. In a script without spaces, each token is a word.
    """
    words: list[tuple[int, int]] = []
    for start, end in offsets:
        start = end - len(text[start:end].lstrip())
        if start == end:
            continue
        last = words[-1][1] if words else -1
        if start < last or (start == last and _is_in_word(text[start - 1]) and _is_in_word(text[start])):
            words[-1] = words[-1][0], max(last, end)
        else:
            words.append((start, end))
    return words


def _is_in_word(character: str) -> bool:
    is_unspaced = unicodedata.east_asian_width(character) == "W" or any(
        ord(character) in script for script in _UNSPACED
    )
    return unicodedata.category(character)[0] in "LMN" and not is_unspaced


def windows_of(length: int, room: int, overlap: int) -> list[tuple[range, range]]:
    """Cut `length` tokens into windows of at most `room`, of which neighbours share `overlap` tokens.

    Return each window's tokens, and the part of them that it labels. A token in two windows is labelled by the one in
    which it is further from the edge, so each token is labelled once.
    """
    starts = range(0, max(1, length - overlap), room - overlap)
    bounds = [0, *(start + overlap // 2 for start in starts[1:]), length]
    return [
        (range(start, min(start + room, length)), range(*bounds[index : index + 2]))
        for index, start in enumerate(starts)
    ]
