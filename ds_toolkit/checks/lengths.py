"""The start-up checks that use the run's real row lengths and pack sizes.

They are needed because some models compute differently on long inputs, which the short rows of the other checks cannot
show. LongRoPE changes the rotary frequencies of a whole batch once one row is long. Llama 4 scales each query by its
index in the input, so a row late in a pack of concatenated rows gets a different result.
"""

from bisect import bisect_left
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import itemgetter

import torch
from torch import Tensor

from ds_toolkit.checks.comparison import FP32_TOLERANCE, Probe
from ds_toolkit.checks.packing import splitting_fault, without_packing
from ds_toolkit.checks.runner import ProbeRunner
from ds_toolkit.errors import UserError
from ds_toolkit.ops.attention.ulysses import splitting_error
from ds_toolkit.utils.notices import notify

# The shortest row that is tested, and the ratio between each tested length and the next shorter one.
_SHORTEST, _RUNG = 2, 8
_MEDIAN = 0.5
# The length of the rows that fill a long pack.
_PACKED_LENGTH = 64


def check_isolation(runner: ProbeRunner, longest: int) -> ProbeRunner:
    """Test whether a row of up to `longest` tokens changes the outputs of the other rows in its batch.

    If so, find the greatest length that has no such effect, and store it as `isolation_length`. Each longer row then
    gets a micro-batch to itself. Preference pairs and GRPO need several sequences in one batch, so for those tasks the
    run is refused instead.
    """
    task, paths = runner.task, runner.model.paths
    longest = min(longest, task.encoder.max_length or longest)
    if longest <= paths.checked_length or paths.isolation_length:
        return runner
    if not (harmless := _find_isolation_length(runner, longest)):
        return runner.with_paths(replace(paths, checked_length=longest))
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
    return runner.with_paths(replace(paths, checked_length=longest, isolation_length=length))


def check_long_pack(runner: ProbeRunner, longest: int, tokens: int) -> ProbeRunner:
    """Turn packing off if a row's outputs depend on the row's position in a packed sequence of `tokens` tokens."""
    paths = runner.model.paths
    if not paths.packs or tokens <= paths.checked_tokens:
        return runner
    length = max(2, min(_PACKED_LENGTH, paths.isolation_length or longest))
    row, runner = runner.task.encoder.probe_row(length), runner.with_paths(replace(paths, checked_tokens=tokens))
    count = max(2, -(-tokens // (row["source_size"] + row["target_size"])))
    # Recognise Llama 4's query scale from the config, because it grows so slowly that the rounding noise of half
    # precision could hide it.
    is_known = runner.task.settings.is_rounded_coarsely and _scales_by_position(runner, tokens)
    if is_known or _depends_on_position(runner, length, count):
        return without_packing(runner, "a row's result would depend on its place in a long pack")
    return runner


def check_long_split(runner: ProbeRunner, longest: int) -> None:
    """Refuse --sequence_parallel if splitting a row of `longest` tokens over the ranks changes the row's outputs."""
    if runner.model.sequence_shard and longest > runner.model.paths.checked_length:
        last_position = min(longest, runner.task.encoder.max_length) - 1
        # Recognise Llama 4's query scale from the config, because only an input of the row's full length would show it.
        if _scales_by_position(runner, longest) or splitting_fault(runner, runner.model.sequence_shard, last_position):
            raise splitting_error(f"at {longest:,} tokens, it treats each by the length of its rank's part")


def _scales_by_position(runner: ProbeRunner, tokens: int) -> bool:
    """Whether the model's config makes attention scale each query by its index, in an input of `tokens` tokens."""
    config = runner.task.source.config.get_text_config()
    return bool(getattr(config, "attn_temperature_tuning", False) and tokens >= config.floor_scale)


def _find_isolation_length(runner: ProbeRunner, longest: int) -> int | None:
    """Return the greatest length that a row may have without changing the outputs of a shorter row in its batch.

    Return None if no length up to `longest` has such an effect. Each test batches a long row with a row of about an
    eighth of that length. A still shorter row would hardly show the effect, which is typically a change of rotary
    frequencies.
    """
    lengths = [longest]
    while lengths[0] > _SHORTEST:
        lengths.insert(0, max(_SHORTEST, lengths[0] // _RUNG))
    for short, long in pairwise(lengths):
        harms = partial(_is_changed_beside, runner, short, Probe(partial(runner.states, [short])))
        if harms(long):
            return short + bisect_left(range(short + 1, long), True, key=harms)
    return None


def _is_changed_beside(runner: ProbeRunner, short: int, alone: Probe, length: int) -> bool:
    """Whether a row of length `short` gets other hidden states when it is batched with a row of this `length`.

    `alone` gives the short row's states when it runs by itself.
    """
    size = alone.outputs().shape[1]
    # The copy lets the long row's states be freed.
    beside = Probe(lambda: runner.states([short, length])[:1, :size].clone())
    return not runner.comparison.agree(beside, alone, _is_median_close, _MEDIAN)


def _depends_on_position(runner: ProbeRunner, length: int, count: int) -> bool:
    """Whether a row's outputs depend on where the row lies in a packed sequence.

    The test packs `count` copies of a row of `length` tokens. The first and the last copy must both give the same
    outputs as the row alone.
    """
    alone = Probe(lambda: runner.states([length])[0])
    size = len(alone.outputs())

    def at_both_ends() -> Tensor:
        packed = runner.states([length] * count)[0]
        return torch.stack([packed[:size], packed[-size:]])

    ends = Probe(at_both_ends)
    first, last = ends.part(itemgetter(0)), ends.part(itemgetter(1))
    # In fp32, compare the pack's last row with its first. In lower precision, compare both with the row alone, because
    # measuring the rounding noise costs far less on one row than on the pack.
    pairs = ((last, alone if runner.comparison.settings.is_rounded_coarsely else first), (first, alone))
    return not all(runner.comparison.agree(found, expected, _is_median_close, _MEDIAN) for found, expected in pairs)


def _is_median_close(found: Tensor, expected: Tensor) -> bool:
    """Whether two tensors of hidden states agree within the fp32 tolerance for at least half of the tokens.

    Not all tokens need agree, because rounding may send a few tokens to other experts, which changes their states a
    lot.
    """
    return bool(((found - expected).norm(dim=-1) - FP32_TOLERANCE * expected.norm(dim=-1)).quantile(_MEDIAN) <= 0)
