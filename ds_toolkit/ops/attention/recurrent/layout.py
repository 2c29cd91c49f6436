"""Decide which tokens of a pack each call of a convolution or a scan gets. Only indices are computed here.

A row's *path* lists the indices of its tokens in the pack, starting with those of the prefix that it shares. An index
past the pack's end is a token in the prefix cache.

A scan cannot run over the whole pack, because its state would pass from each row into the next. So the paths are cut
into *pieces*. A piece starts from an empty state, or from the state that another piece has ended with. That is how a
shared prefix is scanned once for all of its rows.
"""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
# Stands for the token before a row's first one.
START = -1
# The most tokens that transformers' PyTorch implementations are told to process at a time. Their cost for each token
# grows with this number, and their result does not depend on it.
CHUNK = 64
# If rows part this few tokens after the last saved state, each of them scans those tokens again. That is cheaper than
# another call, and keeps the calls few when many rows begin with the same few words.
_RESCANNED = 16
_SHORTEST_CALL, _LENGTHS_PER_DOUBLING = 16, 4


class RowPath(NamedTuple):
    """The indices of a row's tokens. The first `shared` of them belong to earlier rows, or to the prefix cache."""

    tokens: Indices
    shared: int


class Piece(NamedTuple):
    """Consecutive tokens of a path, which a scan processes as one sequence."""

    tokens: Indices
    # The token whose state the piece starts from, or `START`.
    after: int
    # How many pieces must run before this one, one after the other.
    depth: int
    # Whether the state after the piece's last token is needed.
    keeps_state: bool


class ScanCall(NamedTuple):
    """One call of a scan: on a batch of pieces that are padded to `length`, or on joined pieces if `length` is 0."""

    pieces: list[Piece]
    length: int

    @property
    def size(self) -> int:
        return sum(self.length or len(piece.tokens) for piece in self.pieces)


def pieces_of(paths: Sequence[RowPath], total: int, kept: Collection[int], longest: int) -> list[Piece]:
    """Cut the paths of a pack of `total` tokens into pieces of at most `longest` tokens.

    A piece also ends at each token in `kept`.
    """
    forks = {int(path.tokens[path.shared - 1]) for path in paths if path.shared}
    # For each token whose state is known: the depth of the pieces that start from that state.
    depths, pieces = {START: 0} | {token: 1 for token in forks if token >= total}, []
    for tokens, shared in paths:
        known = np.flatnonzero(np.isin(tokens[:shared], list(depths)))
        start = int(known[-1]) + 1 if len(known) else 0
        stops = shared + 1 + np.flatnonzero(np.isin(tokens[shared:], [*forks, *kept, tokens[-1]]))
        for goal in stops.tolist():
            while start < goal:
                stop = min(goal, start + longest)
                last, after = int(tokens[stop - 1]), int(tokens[start - 1]) if start else START
                keeps_state = stop < goal or last in kept or (last in forks and stop - start > _RESCANNED)
                if not keeps_state and stop < len(tokens):
                    break
                pieces.append(Piece(tokens[start:stop], after, depths[after], keeps_state))
                if keeps_state:
                    depths[last] = depths[after] + 1
                start = stop
    return pieces


def padded_length(length: int, chunk: int) -> int:
    """Round a piece's length up, so that pieces of similar length share a call. The result is in whole chunks."""
    next_power = max(_SHORTEST_CALL, 1 << (length - 1).bit_length())
    step = max(min(chunk, next_power), next_power // (2 * _LENGTHS_PER_DOUBLING))
    return length + -length % step


def scan_calls(pieces: list[Piece], chunk: int, joins_stateless: bool, joins_all: bool) -> list[ScanCall]:
    """Group the pieces into calls, in an order in which each piece's starting state is known.

    A variable-length kernel takes pieces that are joined end to end. Some such kernels take all pieces (`joins_all`),
    and some only the pieces that neither start from a state nor keep one (`joins_stateless`). The other pieces are
    padded at their ends. Padding would change the last state, so a piece that keeps its state is never padded.
    """

    def call_of(piece: Piece) -> tuple[int, int]:
        if joins_all or (joins_stateless and piece.after == START and not piece.keeps_state):
            return piece.depth, 0
        length = len(piece.tokens)
        return piece.depth, length if piece.keeps_state else padded_length(length, chunk)

    return [ScanCall(list(group), key[-1]) for key, group in groupby(sorted(pieces, key=call_of), call_of)]


def scan_indices(calls: list[ScanCall], total: int) -> tuple[Indices, Indices]:
    """Return the pack's token for each input of the concatenated calls, and each token's place among their outputs."""
    inputs, places, offset = [], np.empty(total, dtype=np.int64), 0
    for call in calls:
        for piece in call.pieces:
            # A token that is scanned twice has the same output both times, so either place will do.
            places[piece.tokens] = offset + np.arange(len(piece.tokens))
            inputs.append(np.pad(piece.tokens, (0, max(0, call.length - len(piece.tokens))), mode="edge"))
            offset += len(inputs[-1])
    return np.concatenate(inputs), places


def convolution_indices(paths: Sequence[RowPath], reach: int) -> tuple[Indices, Indices]:
    """Lay out the input of a convolution that sees `reach` tokens back: each row's tokens, after the `reach` before.

    Return the token at each place of that input, where `START` stands for zeros, and the place of each of the pack's
    tokens.
    """
    rows = [np.pad(tokens, (reach, 0), constant_values=START)[shared:] for tokens, shared in paths]
    is_own = np.concatenate([np.arange(len(row)) >= reach for row in rows])
    return np.concatenate(rows), np.flatnonzero(is_own)


def tokens_up_to(paths: Sequence[RowPath], ends: Collection[int], reach: int) -> list[int]:
    """Return the last `reach` tokens of each prefix that ends with one of the tokens `ends`."""
    found = set[int]()
    for tokens, _ in paths:
        for place in np.flatnonzero(np.isin(tokens, list(ends))).tolist():
            found.update(tokens[max(0, place + 1 - reach) : place + 1].tolist())
    return sorted(found)
