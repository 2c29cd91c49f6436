"""The start-up checks of packed rows, shared prefixes, and a pack's tokens split over ranks."""

from dataclasses import replace
from typing import Any

from ds_toolkit.checks.passes import Passes
from ds_toolkit.checks.probe import Probe
from ds_toolkit.data.examples import Tokens
from ds_toolkit.data.rows import Row
from ds_toolkit.ops.attention.packing import (
    disable_packing,
    enable_packing,
    lay_out,
    packing_failure_reason,
    sharing_disabled_reason,
)
from ds_toolkit.ops.attention.ulysses import splitting_error
from ds_toolkit.tasks.parts.fast_paths import NOT_PACKED
from ds_toolkit.utils.notices import notify

# The approximate length of the test row that is split over the ranks under --sequence_parallel.
_SPLIT_TOKENS = 12


def check_packing(passes: Passes) -> Passes:
    """Turn on packing if the model gives each packed row the same result as that row alone."""
    task, packed = passes.task, passes.with_reason("packed_rows", None)
    if task.settings.torch_compile and task.settings.do_train and not task.is_causal:
        return without_packing(passes, "attention in bands would break the compiled graph")
    try:
        reason = enable_packing(passes.model.module) or _fault_among(packed, *_packing_probes(packed))
    except Exception as error:
        if not (reason := packing_failure_reason(error)):
            raise
    return without_packing(passes, reason) if reason else packed


def without_packing(passes: Passes, reason: str) -> Passes:
    """Turn packing off, and tell the user why. A run with --sequence_parallel needs packing, and is refused."""
    if passes.model.sequence_shard:
        raise splitting_error(reason)
    disable_packing(passes.model.module)
    notify(f"Rows are length-sorted and padded, not packed: {reason}.")
    return passes.with_reason("packed_rows", reason)


def _packing_probes(passes: Passes) -> tuple[Probe, Probe, Probe]:
    """Return three forward passes that each give the outputs of the same row.

    The row is packed after one row, then packed after a different row of that same length, and then run alone.
    """
    if passes.task.is_causal:
        first, other, tokens = passes.three_rows()
        after_first, after_other = (passes.last_in_pack([lead, tokens], [0, 0]) for lead in (first, other))
        return after_first, after_other, passes.alone(tokens)
    encoder, row = passes.task.encoder, passes.task.encoder.probe_row(5)

    def after(*lead: Row) -> Probe:
        return Probe(lambda: passes.head_states(passes.collate([*lead, row]))[0, -row["target_size"] :])

    other_pair = encoder.encode(Tokens(encoder.probe_tokens(8, seed=1), encoder.probe_tokens(6, seed=2)))
    return after(encoder.probe_row(6)), after(other_pair), after()


def _prefix_probes(passes: Passes) -> tuple[Probe, Probe, Probe]:
    """Return three forward passes that each give the outputs of the same row.

    The row shares its prefix with one row, then with a different row of that same length, and then runs alone.
    """
    first, other, second = passes.three_rows()
    row = first[:3] + second
    after_first, after_other = (passes.last_in_pack([first[:3] + rest, row], [0, 3]) for rest in (first, other))
    return after_first, after_other, passes.alone(row)


def _fault_among(passes: Passes, after_first: Probe, after_other: Probe, alone: Probe) -> str | None:
    if not passes.comparison.is_independent(after_first, after_other):
        return "packed rows would see each other"
    if not passes.comparison.agree(after_first, alone):
        return "a packed row would not get its own positions"
    return None


def check_sharing(passes: Passes) -> Passes:
    """Turn on shared prefixes for a decoder, if a row gets the same result after a shared prefix as alone."""
    model, is_asked = passes.model, passes.task.settings.share_prefixes
    if not model.paths.packs:
        reason: str | None = NOT_PACKED
    elif is_asked is False:
        reason = "--share_prefixes is off"
    # Shared prefixes need a test of their own, because a recurrent layer that restarts at position 0 keeps packed rows
    # apart, but still carries its state from one continuation of a prefix into the next.
    elif not (reason := sharing_disabled_reason(model.module)) and _fault_among(passes, *_prefix_probes(passes)):
        reason = "a row would not get its own result after a shared prefix"
    if model.paths.packs and model.device.type == "cuda" and model.attention_fallbacks:
        fallbacks = "; ".join(sorted(model.attention_fallbacks))
        notify(f"Attention runs without the variable-length kernel: {fallbacks}.")
    if is_asked and reason:
        notify(f"No prefixes are shared: {reason}.")
    if model.sequence_shard and (fault := sharing_disabled_reason(model.module) or splitting_fault(passes)):
        raise splitting_error(fault)
    return passes.with_reason("shared_prefixes", reason)


def splitting_fault(passes: Passes, last_position: int = 0) -> str | None:
    """Return why a short row gets another result when it is split over the ranks, or None if it gets the same.

    The row's last token gets the position id `last_position`, unless its own position is higher.
    """
    model, shard, comparison = passes.model, passes.model.sequence_shard, passes.comparison
    assert shard
    length = max(3 * shard.size, _SPLIT_TOKENS - _SPLIT_TOKENS % shard.size)
    inputs, pack, _ = lay_out([passes.task.encoder.probe_tokens(length, seed=4)], [0])
    inputs["position_ids"][0, -1] = max(last_position, length - 1)

    def whole() -> Any:
        with replace(model, sequence_shard=None).attending({"inputs": inputs, "pack": pack}):
            return passes.token_outputs(inputs)

    def split() -> Any:
        with model.attending({"inputs": inputs, "pack": pack}):
            own = passes.token_outputs({name: shard.own_part(tensor) for name, tensor in inputs.items()})
        return shard.joined(own[None])[0]

    is_same = comparison.agree(Probe(split), Probe(whole))
    if is_same and comparison.settings.is_rounded_coarsely and not last_position:
        # Also test with a shared prefix. A layer that mixes tokens leaks one continuation of the prefix into the next,
        # and that can be detected even if it is smaller than the rounding noise.
        is_same = comparison.is_independent(*_prefix_probes(passes)[:2])
    return None if is_same else "some layer other than attention looks at earlier tokens"
