"""The start-up checks at a run's real sizes. Some models compute differently in a long row, or late in a pack.

LongRoPE gives a whole batch other frequencies once one row is long, and Llama 4 scales queries by their index in the
input. The other checks use rows that are too short to show either.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import itemgetter

import torch
from torch import Tensor

from ds_toolkit.checks.comparison import FP32_TOLERANCE, Comparison
from ds_toolkit.checks.packing import splitting_fault, without_packing
from ds_toolkit.checks.passes import Passes
from ds_toolkit.checks.probe import Probe
from ds_toolkit.errors import UserError
from ds_toolkit.ops.attention.ulysses import splitting_error
from ds_toolkit.utils.notices import notify

# Returns the model's last hidden states, as (rows, tokens, width), for made-up rows of these lengths.
States = Callable[[list[int]], Tensor]
_SHORTEST, _RUNG = 2, 8
_MEDIAN = 0.5
# The length of the rows that fill a long pack.
_PACKED_LENGTH = 64


def check_isolation(passes: Passes, longest: int) -> Passes:
    """Find the length above which a row changes the results of other rows in its batch, if there is one."""
    task, paths = passes.task, passes.model.paths
    longest = min(longest, task.encoder.max_length or longest)
    if longest <= paths.checked_length or paths.isolation_length:
        return passes
    if not (harmless := find_isolation_length(passes.comparison, passes.states, longest)):
        return passes.with_paths(replace(paths, checked_length=longest))
    if task.sequences_per_row > 1:
        raise UserError(
            f"An answer of more than {harmless:,} tokens with its prompt changes what this model makes of the other "
            f"answer beside it. Set --max_length to {harmless} or less."
        )
    length = task.encoder.probe_row(harmless)["source_size"]
    if task.sampling:
        raise UserError(
            f"A prompt and completion of more than {length:,} tokens change what this model samples beside them. Set "
            f"--max_length to {length} or less."
        )
    notify(
        f"A row of more than {length:,} tokens changes what this model makes of the rows beside it, so each such row "
        "gets a micro-batch of its own."
    )
    return passes.with_paths(replace(paths, checked_length=longest, isolation_length=length))


def check_long_pack(passes: Passes, longest: int, tokens: int) -> Passes:
    """Turn packing off if a row's result depends on where it lies in a pack of so many tokens."""
    paths = passes.model.paths
    if not paths.packs or tokens <= paths.checked_tokens:
        return passes
    length = max(2, min(_PACKED_LENGTH, paths.isolation_length or longest))
    row, passes = passes.task.encoder.probe_row(length), passes.with_paths(replace(paths, checked_tokens=tokens))
    count = max(2, -(-tokens // (row["source_size"] + row["target_size"])))
    # Recognise Llama 4's query scale from the config, because it grows so slowly that the rounding noise of half
    # precision could hide it.
    is_known = passes.task.settings.is_rounded_coarsely and _scales_by_place(passes, tokens)
    if is_known or depends_on_place(passes.comparison, passes.states, length, count):
        return without_packing(passes, "a row's result would depend on its place in a long pack")
    return passes


def check_long_split(passes: Passes, longest: int) -> None:
    """Refuse --sequence_parallel if a row of this length gets another result when it is split over the ranks."""
    if passes.model.sequence_shard and longest > passes.model.paths.checked_length:
        last_position = min(longest, passes.task.encoder.max_length) - 1
        # Recognise Llama 4's query scale from the config, because only an input of the row's full length would show it.
        if _scales_by_place(passes, longest) or splitting_fault(passes, last_position):
            raise splitting_error(f"at {longest:,} tokens, it treats each by the length of its rank's part")


def _scales_by_place(passes: Passes, tokens: int) -> bool:
    """Whether the config says that, in an input of this length, the model scales queries by their index."""
    config = passes.task.source.config.get_text_config()
    return bool(getattr(config, "attn_temperature_tuning", False) and tokens >= config.floor_scale)


def find_isolation_length(comparison: Comparison, states: States, longest: int) -> int | None:
    """Return the greatest length that a row may have without changing the result of a shorter row in its batch.

    Return None if a row of length `longest` changes nothing. Each length is tested beside a row that is an eighth as
    long, because changed rotary frequencies would hardly affect a very short row.
    """
    lengths = [longest]
    while lengths[0] > _SHORTEST:
        lengths.insert(0, max(_SHORTEST, lengths[0] // _RUNG))
    for short, long in pairwise(lengths):
        harms = partial(_is_changed_beside, comparison, states, short, Probe(partial(states, [short])))
        if harms(long):
            return short + bisect_left(range(short + 1, long), True, key=harms)
    return None


def _is_changed_beside(comparison: Comparison, states: States, short: int, alone: Probe, length: int) -> bool:
    """Whether a row of length `short` gets other hidden states when it is batched with a row of this `length`.

    `alone` gives the short row's states when it runs by itself.
    """
    size = alone.outputs().shape[1]
    # The copy lets the long row's states be freed.
    beside = Probe(lambda: states([short, length])[:1, :size].clone())
    return not comparison.agree(beside, alone, _is_median_close, _MEDIAN)


def depends_on_place(comparison: Comparison, states: States, length: int, count: int) -> bool:
    """Whether a row of this length gets another result at either end of a pack of `count` such rows."""
    alone = Probe(lambda: states([length])[0])
    size = len(alone.outputs())

    def at_both_ends() -> Tensor:
        packed = states([length] * count)[0]
        return torch.stack([packed[:size], packed[-size:]])

    ends = Probe(at_both_ends)
    first, last = ends.part(itemgetter(0)), ends.part(itemgetter(1))
    # In fp32, compare the pack's last row with its first. In lower precision, compare both with the row alone, because
    # measuring the rounding noise costs far less on one row than on the pack.
    pairs = ((last, alone if comparison.settings.is_rounded_coarsely else first), (first, alone))
    return not all(comparison.agree(found, expected, _is_median_close, _MEDIAN) for found, expected in pairs)


def _is_median_close(found: Tensor, expected: Tensor) -> bool:
    """Whether the median token's states agree within fp32's tolerance.

    The median is used because rounding may send a few tokens to other experts, which changes their states a lot.
    """
    return bool(((found - expected).norm(dim=-1) - FP32_TOLERANCE * expected.norm(dim=-1)).quantile(_MEDIAN) <= 0)
