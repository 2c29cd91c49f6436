"""Converts between entities and the tags of words, in the schemes IOB1, IOB2, IO, BIOES and BILOU."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLU])[-_](.+)")
# BILOU's names for BIOES's prefixes.
_SYNONYMS = {"L": "E", "U": "S"}
# By whether a word is the first and the last of its entity: the prefixes that may mark it, best first.
_PREFIXES = {
    (True, True): ("S", "B", "I", ""),
    (True, False): ("B", "I", ""),
    (False, True): ("E", "I", "", "B"),
    (False, False): ("I", "", "B"),
}


class Entity(NamedTuple):
    """A span of words or of characters, with its type. `end` is the index after the span."""

    start: int
    end: int
    type: str


def parts_of(tag: str) -> tuple[str, str]:
    """Return a tag's prefix, which may be empty, and its type. B-PER gives ("B", "PER")."""
    found = _PREFIXED.fullmatch(tag)
    return (_SYNONYMS.get(found[1], found[1]), found[2]) if found else ("", tag)


def is_entity_tag(text: str) -> bool:
    return text == OUTSIDE or bool(parts_of(text)[0])


def entities_in(tags: Sequence[str], joins_plain: bool) -> list[Entity]:
    """Return the entities that a tag for each word marks, as the CoNLL script and seqeval read them.

    An I- tag that follows another type begins an entity. Neighbours with the same tag and no prefix form one entity if
    `joins_plain` is true. Otherwise each such word stands alone, as for parts of speech.
    """
    entities, is_open = list[Entity](), False
    for index, tag in enumerate(tags):
        prefix, kind = parts_of(tag)
        continues = prefix in ("I", "E") or (joins_plain and not prefix)
        if tag != OUTSIDE and is_open and continues and entities[-1].type == kind:
            entities[-1] = entities[-1]._replace(end=index + 1)
        elif tag != OUTSIDE:
            entities.append(Entity(index, index + 1, kind))
        is_open = tag != OUTSIDE and prefix not in ("E", "S")
    return entities


@dataclass(frozen=True)
class TagSet:
    """The labels of a token classifier, in the order of its logits."""

    names: tuple[str, ...]

    @classmethod
    def for_tags(cls, tags: Iterable[str], declared: Sequence[str]) -> "TagSet":
        """Return the labels of a new head for these tags. If they have prefixes, the labels are IOB2.

        That is the scheme which transformers' pipeline reads. The order is that of `declared`, if it has these labels.
        """
        found = {*tags, *declared}
        kinds = sorted({parts_of(tag)[1] for tag in found - {OUTSIDE}})
        if any(parts_of(tag)[0] for tag in found):
            names = [OUTSIDE, *(f"{prefix}-{kind}" for kind in kinds for prefix in "BI")]
        else:
            names = [OUTSIDE] * (OUTSIDE in found) + kinds
        return cls(tuple(declared if sorted(declared) == sorted(names) else names))

    @cached_property
    def _indices(self) -> dict[tuple[str, str], int]:
        return {parts_of(name): index for index, name in enumerate(self.names)}

    @cached_property
    def types(self) -> set[str]:
        """The entity types, and "O" if it is a label."""
        return {kind for _, kind in self._indices}

    @property
    def joins_plain(self) -> bool:
        return OUTSIDE in self.names

    @property
    def has_prefixes(self) -> bool:
        return any(prefix for prefix, _ in self._indices)

    def index_of(self, kind: str, is_first: bool = False, is_last: bool = False) -> int:
        """Return the label of a word of one of the `types`, given its place in its entity."""
        prefixes = (*_PREFIXES[is_first, is_last], "S", "E")
        return next(self._indices[prefix, kind] for prefix in prefixes if (prefix, kind) in self._indices)
