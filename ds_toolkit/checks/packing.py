"""The start-up checks of packing rows, of sharing and caching their prefixes, and of sequence parallelism."""

from functools import partial
from typing import Any

from ds_toolkit.batching.collate import prefix_batch
from ds_toolkit.checks.comparison import Probe
from ds_toolkit.checks.requirements import are_outputs_close
from ds_toolkit.checks.runner import ProbeRunner
from ds_toolkit.data.examples import Tokens
from ds_toolkit.data.rows import Row
from ds_toolkit.ops.attention.pack import lay_out
from ds_toolkit.ops.attention.packing import (
    disable_packing,
    enable_packing,
    packing_failure_reason,
    sharing_disabled_reason,
)
from ds_toolkit.ops.attention.prefix_cache import temporary_prefix_cache
from ds_toolkit.ops.attention.ulysses import SequenceShard, splitting_error
from ds_toolkit.tasks.parts.cross_entropy import run_prefixes
from ds_toolkit.tasks.parts.fast_paths import NOT_PACKED
from ds_toolkit.utils.notices import notify

# The approximate length of the test row that is split over the ranks under --sequence_parallel.
_SPLIT_TOKENS = 12


def check_packing(runner: ProbeRunner) -> ProbeRunner:
    """Turn on packing if the model gives a row the same outputs in a packed sequence as when the row runs alone."""
    task, packed = runner.task, runner.with_reason("packed_rows", None)
    if reason := task.packing_disabled_reason(runner.model.module):
        return runner.with_reason("packed_rows", reason)
    if task.settings.torch_compile and task.settings.do_train and not task.is_causal:
        return without_packing(runner, "attention in bands would break the compiled graph")
    try:
        reason = enable_packing(runner.model.module) or _packing_fault(packed)
    except Exception as error:
        if not (reason := packing_failure_reason(error)):
            raise
    return without_packing(runner, reason) if reason else packed


def without_packing(runner: ProbeRunner, reason: str) -> ProbeRunner:
    """Turn packing off, and tell the user the `reason`.

    With --sequence_parallel, refuse the run instead, because sequence parallelism needs packing.
    """
    if runner.model.sequence_shard:
        raise splitting_error(reason)
    disable_packing(runner.model.module)
    notify(f"Rows are length-sorted and padded, not packed: {reason}.")
    return runner.with_reason("packed_rows", reason)


def _packing_fault(runner: ProbeRunner) -> str | None:
    if runner.task.is_causal:
        return _fault_among(runner, *_decoder_probes(runner, shared=0))
    return _fault_among(runner, *_seq2seq_probes(runner)) if runner.task.generates else _classifier_fault(runner)


def _classifier_fault(runner: ProbeRunner) -> str | None:
    """Test an encoder's state at a packed row's first token, and that the head needs no other token's state."""
    encoder, padding = runner.task.encoder, runner.with_reason("packed_rows", NOT_PACKED)
    lead, row = encoder.probe_rows()
    other = lead | {"input_ids": encoder.probe_tokens(lead["source_size"], seed=1)}

    def after(first: Row) -> Probe:
        return Probe(lambda: runner.body_states([first, row])[0, 1:])

    if fault := _fault_among(runner, after(lead), after(other), Probe(lambda: padding.body_states([row])[0, :1])):
        return fault
    packed_logits, padded_logits = (Probe(partial(way.outputs, [lead, row])) for way in (runner, padding))
    is_same = runner.comparison.agree(packed_logits, padded_logits, are_outputs_close)
    return None if is_same else "the classifier reads more than a row's first token"


def _seq2seq_probes(runner: ProbeRunner) -> tuple[Probe, Probe, Probe]:
    """Return three forward passes of an encoder-decoder, which should all give the same outputs for one test row.

    The first pass packs the test row after another row. The second replaces that other row with different tokens of the
    same length. The third runs the test row alone.
    """
    encoder, row = runner.task.encoder, runner.task.encoder.probe_row(5)

    def after(*lead: Row) -> Probe:
        return Probe(lambda: runner.head_states(runner.collate([*lead, row]))[0, -row["target_size"] :])

    other_pair = encoder.encode(Tokens(encoder.probe_tokens(8, seed=1), encoder.probe_tokens(6, seed=2)))
    return after(encoder.probe_row(6)), after(other_pair), after()


def _decoder_probes(runner: ProbeRunner, shared: int) -> tuple[Probe, Probe, Probe]:
    """Return three forward passes of a decoder, which should all give the same outputs for one test row.

    The first pass packs the test row after another row. The two rows share their first `shared` tokens, which are
    computed only once. The second pass changes the other row's remaining tokens. The third runs the test row alone.
    """
    first, other, second = runner.three_rows()
    row = first[:shared] + second
    after_first, after_other = (
        runner.last_in_pack([first[:shared] + rest, row], [0, shared]) for rest in (first, other)
    )
    return after_first, after_other, runner.alone(row)


def _fault_among(runner: ProbeRunner, after_first: Probe, after_other: Probe, alone: Probe) -> str | None:
    if not runner.comparison.is_independent(after_first, after_other):
        return "packed rows would see each other"
    if not runner.comparison.agree(after_first, alone):
        return "a packed row would not get its own positions"
    return None


def check_sharing(runner: ProbeRunner) -> ProbeRunner:
    """Turn on prefix sharing, which computes a prefix of several rows only once, if it leaves their outputs unchanged.

    With --sequence_parallel, also refuse a model whose outputs change when a row is split over the ranks.
    """
    model, is_asked = runner.model, runner.task.settings.share_prefixes
    if not model.paths.packs:
        reason: str | None = NOT_PACKED
    elif is_asked is False:
        reason = "--share_prefixes is off"
    # Shared prefixes need a test of their own, because a recurrent layer that restarts at position 0 keeps packed rows
    # apart, but still carries its state from one continuation of a prefix into the next.
    elif not (reason := sharing_disabled_reason(model.module)) and _fault_among(runner, *_decoder_probes(runner, 3)):
        reason = "a row would not get its own result after a shared prefix"
    if model.paths.packs and model.device.type == "cuda" and model.attention_fallbacks:
        fallbacks = "; ".join(sorted(model.attention_fallbacks))
        notify(f"Attention runs without the variable-length kernel: {fallbacks}.")
    if is_asked and reason:
        notify(f"No prefixes are shared: {reason}.")
    if model.sequence_shard and (
        fault := sharing_disabled_reason(model.module) or splitting_fault(runner, model.sequence_shard)
    ):
        raise splitting_error(fault)
    return runner.with_reason("shared_prefixes", reason)


def prefix_cache_fault(runner: ProbeRunner) -> str | None:
    """Test whether a row keeps its outputs if its prefix comes from the prefix cache. If not, return the reason."""
    model = runner.model
    prefix, _, rest = runner.three_rows()

    def after_cached_prefix() -> Any:
        batch, places = prefix_batch([prefix], [0])
        with temporary_prefix_cache(model.module):
            run_prefixes(model, model.module, batch, "fill")
            return runner.pack_outputs(*lay_out([prefix + rest], [len(prefix)], places)[:2])

    alone = runner.alone(prefix + rest).part(lambda outputs: outputs[len(prefix) :])
    is_same = runner.comparison.agree(Probe(after_cached_prefix), alone)
    return None if is_same else "a row would not get its own result from the cache"


def splitting_fault(runner: ProbeRunner, shard: SequenceShard, last_position: int = 0) -> str | None:
    """Test whether splitting a short row over the sequence-parallel ranks changes the row's outputs.

    Return the reason if the outputs change, and otherwise None. To imitate a long row, pass a large `last_position`,
    which becomes the position id of the row's last token.
    """
    model, comparison = runner.model, runner.comparison
    length = max(3 * shard.size, _SPLIT_TOKENS - _SPLIT_TOKENS % shard.size)
    inputs, pack, _ = lay_out([runner.task.encoder.probe_tokens(length, seed=4)], [0])
    inputs["position_ids"][0, -1] = max(last_position, length - 1)

    def split() -> Any:
        with model.attending({"inputs": inputs, "pack": pack}):
            own = runner.token_outputs({name: shard.own_part(tensor) for name, tensor in inputs.items()})
        return shard.joined(own[None])[0]

    is_same = comparison.agree(Probe(split), Probe(lambda: runner.pack_outputs(inputs, pack)))
    if is_same and comparison.settings.is_rounded_coarsely and not last_position:
        # Also test with a shared prefix. A layer that mixes tokens leaks one continuation of the prefix into the next,
        # and that can be detected even if it is smaller than the rounding noise.
        is_same = comparison.is_independent(*_decoder_probes(runner, shared=3)[:2])
    return None if is_same else "some layer other than attention looks at earlier tokens"
