"""Keep track of the completions that are being decoded, and of where the shared cache holds their tokens.

Each completion has a slot. The cache has keys for all of a slot's text except its last token, which is the input of the
next decoding step. A slot without a live completion still runs in that step, so that the shapes stay the same, and its
result is ignored.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_toolkit.data.prefixes import common_length
from ds_toolkit.ops.decoding.cache import DecodingStep, Piece, Prefill, Readers, Span, Store
from ds_toolkit.ops.decoding.forward import CachedForward, Replay
from ds_toolkit.ops.decoding.requests import Group

# The most tokens that one forward pass of a prefill reads.
PREFILL_TOKENS = 4096
# A common prefix gets a store of its own only from this length on, since each store costs a kernel in each layer.
LEAST_COMMON = 32
# Lengths are multiples of this, which suits the kernels and lets shapes repeat.
_ALIGNMENT = 16
_FIRST_ROOM = 64

FREE, LIVE, WAITING = range(3)
_FIELDS = np.dtype(
    [
        # FREE, LIVE, or WAITING for a reply. `number` says which completion this is.
        *((name, np.int64) for name in ("state", "number")),
        # The place of its prompt, and how many of its first tokens it reads from the shared stores.
        *((name, np.int64) for name in ("place", "shared")),
        # The length of its text: now, when the current turn began, and at most.
        *((name, np.int64) for name in ("length", "start", "limit")),
        ("seed", np.uint64),
        # The current turn's summed log-probability and entropy.
        ("figures", np.float64, 2),
    ]
)


def aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


def common_prefix(prompts: Sequence[list[int]]) -> list[int]:
    """Return the leading tokens of these prompts that the cache stores only once."""
    first, last = np.array(min(prompts)), np.array(max(prompts))
    length = min(common_length(first, last), min(map(len, prompts)) - 1)
    return prompts[0][:length] if len(prompts) > 1 and length >= LEAST_COMMON else []


class Slots:
    """The slots of one call of the sampler, and their cache.

    Call `settle` between any change and the next call of `logits`.
    """

    def __init__(
        self,
        forward: CachedForward,
        device: torch.device,
        prompts: list[list[int]],
        count: int,
        prompt_places: int,
        replays: bool,
    ) -> None:
        """Make `count` slots, and a cache that holds `prompt_places` of the `prompts` at a time.

        If `prompt_places` is 0, each slot keeps its prompt among its own tokens.
        """
        self._forward, self._device, self._replays = forward, device, replays
        self.table = np.zeros(count, _FIELDS)
        self.table["length"] = 1
        self.texts = np.zeros((count, 1), np.int64)
        prefix = common_prefix(prompts)
        self._common = Store(1, len(prefix))
        self._shares_prompts = prompt_places > 0
        longest = aligned(max(map(len, prompts)) - 1 - len(prefix))
        self._prompts = Store(prompt_places, longest) if self._shares_prompts else Store(1, 0)
        self._own = Store(count, 0)
        self._unread = [Piece(prefix, [], Span(self._common, 0, 0, len(prefix)))]
        self._members = np.zeros((1, 1), np.int64)
        self._step: Callable[..., Tensor] | None = None

    def with_state(self, state: int) -> NDArray[np.int64]:
        return np.flatnonzero(self.table["state"] == state)

    def store_prompt(self, prompt: list[int]) -> int | None:
        """Put a prompt in a place that no slot reads, and return that place. Return None if there is none."""
        if not self._shares_prompts:
            return 0
        free = np.setdiff1d(np.arange(self._prompts.places), self.table["place"][self.table["state"] != FREE])
        if not len(free):
            return None
        place, rest = int(free[0]), prompt[self._common.length : -1]
        earlier = [Span(self._common, 0, 0, self._common.length)]
        self._unread.append(Piece(rest, earlier, Span(self._prompts, place, 0, len(rest))))
        return place

    def begin(self, slot: int, number: int, place: int, turn: Group) -> None:
        """Start a completion, whose prompt `store_prompt` has put in `place`."""
        row = self.table[slot]
        row["number"], row["place"], row["shared"] = number, place, len(turn.prompt) - 1
        if not self._shares_prompts:
            row["shared"] = common = self._common.length
            rest = turn.prompt[common:-1]
            self._unread.append(Piece(rest, [Span(self._common, 0, 0, common)], Span(self._own, slot, 0, len(rest))))
        self._start_turn(slot, turn)

    def resume(self, slot: int, turn: Group) -> None:
        """Start a slot's next turn. The cache keeps as much of the slot's text as the turn's prompt begins with."""
        row, context = self.table[slot], turn.prompt[:-1]
        kept = common_length(self.texts[slot, : row["length"] - 1], np.array(context))
        row["shared"] = shared = min(int(row["shared"]), kept)
        common = min(shared, self._common.length)
        earlier = [
            Span(self._common, 0, 0, common),
            Span(self._prompts, int(row["place"]), 0, shared - common),
            Span(self._own, slot, 0, kept - shared),
        ]
        self._unread.append(Piece(context[kept:], earlier, Span(self._own, slot, kept - shared, len(context) - shared)))
        self._start_turn(slot, turn)

    def _start_turn(self, slot: int, turn: Group) -> None:
        row, length = self.table[slot], len(turn.prompt)
        row["state"], row["seed"], row["figures"] = LIVE, turn.seeds[0], 0
        row["length"], row["start"], row["limit"] = length, length, length + turn.max_length
        self._widen_texts(length + 1)
        self.texts[slot, :length] = turn.prompt

    def _widen_texts(self, length: int) -> None:
        if length > self.texts.shape[1]:
            self.texts = np.pad(self.texts, ((0, 0), (0, 2 * length - self.texts.shape[1])))

    def release(self, slot: int) -> None:
        self.table[slot] = 0
        self.table[slot]["length"] = 1

    def append(self, live: NDArray[np.int64], tokens: NDArray[np.int64], figures: NDArray[np.float64]) -> None:
        """Add a token to each of the slots `live`."""
        self._widen_texts(int(self.table["length"].max()) + 1)
        self.texts[live, self.table["length"][live]] = tokens
        self.table["length"][live] += 1
        self.table["figures"][live] += figures

    def right_aligned_texts(self) -> Tensor:
        """Return each slot's text, padded on the left with its first token."""
        lengths = self.table["length"][:, None]
        indices = (lengths + np.arange(-lengths.max(), 0)).clip(min=0)
        return torch.from_numpy(np.take_along_axis(self.texts, indices, axis=1)).to(self._device)

    def keep(self, slots: NDArray[np.int64]) -> None:
        """Drop all other slots, and the prompts that only they read. The slots are numbered anew."""
        self.table, self.texts = self.table[slots], self.texts[slots]
        places, self.table["place"] = np.unique(self.table["place"], return_inverse=True)
        self._prompts.resize(aligned(max(0, int(self.table["shared"].max()) - self._common.length)), places)
        self._own.resize(self._own.length, slots)
        self._members, self._step = np.zeros((1, 1), np.int64), None

    def settle(self) -> None:
        """Run the prefill of all new text, and give each slot a seat among the readers of its prompt."""
        self._make_room()
        unread, self._unread = self._unread, []
        # The other pieces read the common prefix, so it needs passes of its own.
        for is_common in (True, False):
            for pieces in _passes([piece for piece in unread if (piece.target.store is self._common) == is_common]):
                self._forward(Prefill(pieces, self._device))
        used = np.flatnonzero(self.table["state"] != FREE)
        used = used[np.argsort(self.table["place"][used], kind="stable")]
        places, self._seats = self.table["place"][used], np.zeros(len(self.table), np.int64)
        self._seats[used] = np.arange(len(used)) - np.searchsorted(places, places)
        shape = self._prompts.places, max(self._members.shape[1], int(self._seats.max()) + 1)
        if shape != self._members.shape:
            self._step = None
        self._members = np.zeros(shape, np.int64)
        self._members[places, self._seats[used]] = used

    def _make_room(self) -> int:
        """Grow the store of the slots' own tokens if it has to, and return the most tokens that a slot has in it."""
        table = self.table
        needed = int((table["length"] - table["shared"]).max())
        if needed > self._own.length:
            most = max(needed, int((table["limit"] - table["shared"]).max()))
            self._own.resize(aligned(min(most, max(_FIRST_ROOM, needed * 3 // 2))))
            self._step = None
        return needed

    def logits(self) -> Tensor:
        """Run one decoding step, and return the logits of each slot's next token."""
        span, table = aligned(self._make_room()), self.table
        positions = table["length"] - 1
        columns = self.texts[np.arange(len(table)), positions], positions, table["shared"], table["place"], self._seats
        inputs = [torch.from_numpy(array).to(self._device) for array in (np.stack(columns), self._members)]
        if not self._replays:
            return self.decode(span, *inputs)
        self._step = self._step or Replay(partial(self.decode, self._own.length))
        return self._step(*inputs)

    def decode(self, span: int, columns: Tensor, members: Tensor) -> Tensor:
        """The part of a decoding step that runs on the device. Its shapes change only when a store is resized."""
        tokens, positions, shared, places, seats = columns
        everyone = torch.arange(len(tokens), device=tokens.device)
        readers = [
            Readers(self._common, 0, everyone[None], torch.zeros_like(everyone), everyone),
            Readers(self._prompts, self._common.length, members, places, seats),
        ]
        readers = [part for part in readers if part.store.length]
        return self._forward(DecodingStep(tokens, positions, shared, self._own, span, readers))

    def close(self) -> None:
        """Free a CUDA graph at once. It refers to this object, so it would otherwise wait for the garbage collector."""
        self._step = None


def _passes(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Pack pieces into forward passes of at most `PREFILL_TOKENS` tokens. A longer piece takes several passes."""
    packed, room = list[Piece](), PREFILL_TOKENS
    for tokens, earlier, target in pieces:
        for start in range(0, len(tokens), PREFILL_TOKENS):
            part, middle = tokens[start : start + PREFILL_TOKENS], target.start + start
            if len(part) > room:
                yield packed
                packed, room = [], PREFILL_TOKENS
            read = [*earlier, target._replace(stop=middle)]
            packed.append(Piece(part, read, target._replace(start=middle, stop=middle + len(part))))
            room -= len(part)
    if packed:
        yield packed
