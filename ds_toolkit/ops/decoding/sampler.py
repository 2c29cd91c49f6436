"""The sampler: continuous batching on a cache that completions share.

A fixed number of slots is decoded together. When a completion ends, the next one takes its slot. When none is left to
start, the batch shrinks. What runs in which step depends only on the tokens, and never on how long a tool took, so a
repeated run also rounds in the same way.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ds_toolkit.ops.cast_weights import weights_cast_once
from ds_toolkit.ops.decoding.draws import choose
from ds_toolkit.ops.decoding.forward import CachedForward
from ds_toolkit.ops.decoding.requests import Completion, Dialogue, Group, Rules
from ds_toolkit.ops.decoding.slots import FREE, LIVE, WAITING, Slots

# The batch shrinks when this share of its slots is free, because shrinking copies the cache. With CUDA graphs, it also
# costs a new capture, and a free slot costs little.
_FREE_SHARE, _FREE_SHARE_WITH_GRAPHS = 1 / 8, 1 / 2


def prompts_held(slots: int, sizes: Sequence[int]) -> int:
    """Return how many prompts the cache holds at a time, for groups of these `sizes`.

    Prompts that overlap in time need places of their own: a new group starts while the last completions of others run.
    If no prompt has several completions, none is held apart, which saves a kernel in each layer.
    """
    if max(sizes) == 1:
        return 0
    if sum(sizes) <= slots:
        return len(sizes)
    return min(len(sizes), slots, 2 * -(-slots * len(sizes) // sum(sizes)))


@dataclass(frozen=True)
class SharedCacheSampler:
    """Samples completions from a decoder that has passed the start-up check of the shared cache.

    A completion depends on its prompt and its seed, never on the rest of the batch.
    """

    model: Any
    device: torch.device
    rules: Rules
    # The most completions that are decoded at once.
    slots: int
    # The context in which the model's blocks are compiled, if they are.
    compiled: Callable[[], AbstractContextManager[None]] | None = None
    # Whether decoding steps are replayed as CUDA graphs.
    replays: bool = False
    # Gets each step's new tokens, as a streamer needs them.
    on_tokens: Callable[[Tensor], None] | None = None

    def sample(self, groups: Sequence[Group], dialogue: Dialogue | None = None) -> list[Completion]:
        if not groups:
            return []
        # A compiled block would need a second graph for a single slot.
        least = 2 if self.compiled else 1
        sizes = [len(group.seeds) for group in groups]
        count, prompts = max(least, min(self.slots, sum(sizes))), [group.prompt for group in groups]
        slots = Slots(CachedForward(self.model), self.device, prompts, count, prompts_held(count, sizes), self.replays)
        with closing(slots), weights_cast_once(self.model), self.compiled() if self.compiled else nullcontext():
            return _Decoding(self, slots, least, groups, dialogue).run()


class _Decoding:
    """One call of the sampler. Python loops only over the completions that start or end in a step."""

    def __init__(
        self, sampler: SharedCacheSampler, slots: Slots, least: int, groups: Sequence[Group], dialogue: Dialogue | None
    ) -> None:
        self.sampler, self.slots, self.least, self.dialogue = sampler, slots, least, dialogue
        self.ends = np.array(list(sampler.rules.ends), np.int64)
        turns = [(group, seed) for group in groups for seed in group.seeds]
        self.unstarted = deque(enumerate(turns))
        # The group that started last, and the place of its prompt.
        self.newest: tuple[Group | None, int] = None, 0
        # The numbers of the completions that wait for a reply, oldest first.
        self.waiting = deque[int]()
        self.finished: dict[int, Completion] = {}

    def run(self) -> list[Completion]:
        while self._fill():
            while not self._step():
                pass
        return [self.finished[number] for number in range(len(self.finished))]

    def _fill(self) -> bool:
        """Give the free slots work. Return whether any completion is live."""
        slots = self.slots
        self._start_completions()
        # Take the older half of the replies once they hold up half of the batch. They have had the most time, and their
        # tokens are read in one pass.
        while len(self.waiting) >= max(1, live := len(slots.with_state(LIVE))):
            for _ in range(-(-len(self.waiting) // 2) if live else len(self.waiting)):
                self._take_reply(self.waiting.popleft())
            self._start_completions()
        if not live:
            return False
        slots.settle()
        free, share = slots.with_state(FREE), _FREE_SHARE_WITH_GRAPHS if self.sampler.replays else _FREE_SHARE
        if not self.unstarted and len(free) >= share * len(slots.table) and len(slots.table) > self.least:
            spare = max(0, self.least - (len(slots.table) - len(free)))
            slots.keep(np.setdiff1d(np.arange(len(slots.table)), free[spare:]))
            slots.settle()
        return True

    def _start_completions(self) -> None:
        for slot in self.slots.with_state(FREE)[: len(self.unstarted)].tolist():
            number, (group, seed) = self.unstarted[0]
            if group is not self.newest[0]:
                if (place := self.slots.store_prompt(group.prompt)) is None:
                    return
                self.newest = group, place
            self.unstarted.popleft()
            self.slots.begin(slot, number, self.newest[1], group._replace(seeds=[seed]))

    def _take_reply(self, number: int) -> None:
        assert self.dialogue
        table = self.slots.table
        (slot,) = np.flatnonzero((table["state"] == WAITING) & (table["number"] == number)).tolist()
        if turn := self.dialogue.next_turn(number):
            self.slots.resume(slot, turn)
        else:
            self.slots.release(slot)

    def _step(self) -> bool:
        """Decode one token for each live completion. Return whether any of them has ended."""
        slots, rules, table = self.slots, self.sampler.rules, self.slots.table
        live, logits = slots.with_state(LIVE), slots.logits()
        texts = slots.right_aligned_texts().to(logits.device) if rules.processors else None
        tokens, figures = choose(rules, logits, texts, table["seed"], table["length"] - table["start"])
        # The host waits for the device only here.
        found = torch.cat([tokens[:, None].double(), figures.double()], dim=1).cpu().numpy()[live]
        new = found[:, 0].astype(np.int64)
        slots.append(live, new, found[:, 1:])
        if self.sampler.on_tokens:
            self.sampler.on_tokens(torch.from_numpy(new))
        has_stopped = np.isin(new, self.ends)
        if rules.stops:
            has_stopped |= rules.stops(slots.right_aligned_texts().cpu(), None).numpy()[live]
        has_ended = has_stopped | (table["length"] == table["limit"])[live]
        for slot, is_truncated in zip(live[has_ended].tolist(), (~has_stopped[has_ended]).tolist(), strict=True):
            self._end_turn(slot, is_truncated)
        return bool(has_ended.any())

    def _end_turn(self, slot: int, is_truncated: bool) -> None:
        row = self.slots.table[slot]
        number, tokens = int(row["number"]), self.slots.texts[slot, row["start"] : row["length"]].tolist()
        self.finished[number] = Completion(tokens, is_truncated, *row["figures"].tolist())
        if self.dialogue and self.dialogue.reply_to(number, self.finished[number]):
            row["state"] = WAITING
            self.waiting.append(number)
        else:
            self.slots.release(slot)
