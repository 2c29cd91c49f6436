"""Keep packed rows apart in the convolutions and scans of a hybrid model, such as Qwen3.5, Granite 4 or LFM2.

A mixer's projections and norms treat each token separately, so they run on the pack as it is. Only its convolution and
its scan look at earlier tokens. For those two, this module rearranges the tokens (`layout.py`), calls transformers' own
function, and puts the outputs back in the pack's order. transformers' function runs a GPU kernel if one is installed.

The rows reach a mixer as a keyword argument of the model's `forward`, so that the mixer also gets them when activation
checkpointing runs it again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_toolkit.compat.transformers import mixers as library
from ds_toolkit.ops import lookups
from ds_toolkit.ops.attention.pack import Pack
from ds_toolkit.ops.attention.prefix_cache import cached_states, keeping_states
from ds_toolkit.ops.attention.recurrent import layout
from ds_toolkit.ops.attention.recurrent.layout import CHUNK, START, Indices, RowPath, ScanCall


class _Scan(NamedTuple):
    """How to call one of transformers' scan functions."""

    # The names of its leading parameters, and which of those have the shape (row, token, ...).
    parameters: tuple[str, ...]
    by_token: tuple[str, ...]
    # The options that take the first state, and that ask for the last state.
    first_state: str
    wants_state: str
    # The Python module of its GPU kernel, and the option that tells the kernel where joined pieces end. With
    # "cu_seqlens" each piece has its own first and last state, and with "seq_idx" it does not.
    kernel: str
    bounds: str


_DELTA_INPUTS = ("query", "key", "value", "g", "beta")
_DELTA_RULE = _Scan(
    _DELTA_INPUTS, _DELTA_INPUTS, "initial_state", "output_final_state", "fla.ops.gated_delta_rule", "cu_seqlens"
)
_SCANS = {
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "chunk_kimi_delta_attention": _DELTA_RULE._replace(kernel="fla.ops.kda"),
    "mamba2_chunk_scan": _Scan(
        ("x", "dt", "A", "B", "C"),
        ("x", "dt", "B", "C"),
        "initial_states",
        "return_final_states",
        "mamba_ssm.ops.triton.ssd_combined",
        "seq_idx",
    ),
}
# The backward pass of transformers' PyTorch implementations costs the square of a call's number of chunks, so a long
# row takes several calls. A GPU gets more chunks in a call than a CPU, because each call costs it more.
_CHUNKS_PER_CALL = {False: 1, True: 8}
# Set on a model and its mixers once they have their hooks.
_HAS_HOOK = "passes_packed_rows"


@dataclass(eq=False)
class _Rows:
    """The rows of a pack, with the indices that all of the model's mixers use. Each is computed when first needed."""

    pack: Pack
    _known: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def total(self) -> int:
        return sum(self.pack.own_lengths)

    @cached_property
    def shares(self) -> bool:
        return self.pack.lengths != self.pack.own_lengths

    @cached_property
    def paths(self) -> list[RowPath]:
        pack = self.pack
        rows = np.split(pack.paths, np.cumsum(pack.lengths)[:-1])
        return [RowPath(tokens, len(tokens) - own) for tokens, own in zip(rows, pack.own_lengths, strict=True)]

    def once(self, compute: Callable[..., Any], *arguments: Any) -> Any:
        if (compute, arguments) not in self._known:
            self._known[compute, arguments] = compute(self, *arguments)
        return self._known[compute, arguments]

    def select(self, states: Tensor, indices: Tensor) -> Tensor:
        """Pick tokens from `states`, which is (token, ...). Only shared tokens get gradients from several copies."""
        return lookups.index_select(states, 0, indices) if self.shares else states.index_select(0, indices)


class _MixerCall(NamedTuple):
    rows: _Rows
    mixer: nn.Module


_current_rows: ContextVar[_Rows | None] = ContextVar("rows_of_mixers", default=None)


def mixers_disabled_reason(model: nn.Module) -> str | None:
    """Return why the model's mixers cannot take packed rows, or None if no reason is known without running them."""
    if any(library.has_function(mixer, "mamba_selective_scan") for mixer in library.mixers_of(model).values()):
        return "the scan of Mamba-1 can neither restart nor continue from a state"
    return None


def enable_mixers(model: nn.Module) -> None:
    """Let the model's mixers, if it has any, take packed rows inside `rows_of_mixers`."""
    replacements: dict[str, Callable[..., Any]] = {name: partial(_scan, scan) for name, scan in _SCANS.items()}
    replacements |= {library.CONVOLUTION: _convolve, library.FUSED_MIXER: lambda *_, **__: None}
    for path, mixer in library.mixers_of(model).items():
        library.intercept(mixer, replacements)
        outer = (model.get_submodule(path.rsplit(".", cuts)[0]) for cuts in range(1, path.count(".") + 1))
        decoder = next((module for module in outer if isinstance(module, PreTrainedModel)), model)
        for module, hook in ((decoder, _pass_rows), (mixer, _name_mixer)):
            if not vars(module).get(_HAS_HOOK):
                vars(module)[_HAS_HOOK] = True
                module.register_forward_pre_hook(hook, with_kwargs=True)


@contextmanager
def rows_of_mixers(pack: Pack) -> Iterator[None]:
    """Tell the mixers where the rows of `pack` are, for forward passes inside the `with` block."""
    token = _current_rows.set(_Rows(pack))
    try:
        yield
    finally:
        _current_rows.reset(token)


def _pass_rows(_decoder: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    rows = _current_rows.get()
    return (arguments, options | {library.PACKED: rows}) if rows else None


def _name_mixer(mixer: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Add the mixer to the rows, because the prefix cache is kept on the mixer, and a scan is not told its layer."""
    rows = options.get(library.PACKED)
    return None if rows is None else (arguments, {**options, library.PACKED: _MixerCall(rows, mixer)})


def _on_device(indices: Indices | Sequence[int], device: torch.device) -> Tensor:
    # From pinned memory, the copy does not wait for the device.
    on_host = torch.tensor(indices, dtype=torch.long)
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host


class _ConvolutionPlan(NamedTuple):
    # The tokens to read from the prefix cache. They are appended to the pack's tokens, and so is one token of zeros.
    cached: list[int]
    # The index among all those of each input of the convolution, and the output of each of the pack's tokens.
    inputs: Tensor
    places: Tensor


def _plan_convolution(rows: _Rows, reach: int, device: torch.device) -> _ConvolutionPlan:
    tokens, places = layout.convolution_indices(rows.paths, reach)
    cached = np.unique(tokens[tokens >= rows.total])
    inputs = np.where(tokens < rows.total, tokens, rows.total + cached.searchsorted(tokens))
    inputs[tokens == START] = rows.total + len(cached)
    return _ConvolutionPlan((cached - rows.total).tolist(), _on_device(inputs, device), _on_device(places, device))


# The convolution and the scan are not compiled, because every arrangement of rows would need its own graph.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _convolve(
    original: Callable[..., Tensor], call: _MixerCall, conv: nn.Conv1d, states: Tensor, *arguments: Any, **options: Any
) -> Tensor:
    """Run a causal convolution on `states`, which is (1, channel, token), in one call for all rows."""
    rows, by_token = call.rows, states[0].T
    reach = (conv.kernel_size[0] - 1) * conv.dilation[0]
    plan: _ConvolutionPlan = rows.once(_plan_convolution, reach, states.device)
    stored = cached_states(conv) if plan.cached else {}
    appended = torch.stack([*(stored[token] for token in plan.cached), by_token.new_zeros(by_token.shape[1])])
    spaced = rows.select(torch.cat([by_token, appended]), plan.inputs)
    output = original(conv, spaced.T[None], *arguments, **options)[0].T.index_select(0, plan.places)
    if rows.pack.prefix_ends:
        kept = layout.tokens_up_to(rows.paths, rows.pack.prefix_ends, reach)
        output = keeping_states(conv, rows.pack.cache_use, kept, by_token[_on_device(kept, states.device)], output)
    return output.T[None]


class _ScanPlan(NamedTuple):
    calls: list[ScanCall]
    # The pack's token for each input of the calls, and each token's place among their outputs.
    inputs: Tensor
    places: Tensor
    # For each call on joined pieces: the value of the kernel's option that says where they end.
    bounds: list[Tensor | None]


def _plan_scan(rows: _Rows, chunk: int, bounds_option: str | None, device: torch.device) -> _ScanPlan:
    longest = max(rows.pack.lengths) if bounds_option else chunk * _CHUNKS_PER_CALL[device.type == "cuda"]
    pieces = layout.pieces_of(rows.paths, rows.total, set(rows.pack.prefix_ends), longest)
    calls = layout.scan_calls(pieces, chunk, bounds_option == "seq_idx", bounds_option == "cu_seqlens")

    def bounds_of(call: ScanCall) -> Tensor:
        lengths = [len(piece.tokens) for piece in call.pieces]
        if bounds_option == "cu_seqlens":
            return _on_device([*accumulate(lengths, initial=0)], device).int()
        return _on_device(np.repeat(np.arange(len(lengths)), lengths), device).int()[None]

    inputs, places = (_on_device(indices, device) for indices in layout.scan_indices(calls, rows.total))
    return _ScanPlan(calls, inputs, places, [None if call.length else bounds_of(call) for call in calls])


def has_kernel(scan: _Scan, device: torch.device) -> bool:
    return device.type == "cuda" and library.is_kernel_loaded(scan.kernel)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _scan(scan: _Scan, original: Callable[..., Any], call: _MixerCall, *arguments: Any, **options: Any) -> Any:
    """Run a scan separately on each row of the pack. A row continues from the state after its shared prefix."""
    rows, (options, device) = (
        call.rows,
        (dict(zip(scan.parameters, arguments, strict=False)) | options, arguments[0].device),
    )
    leading = {name: options.pop(name) for name in scan.parameters}
    is_fused = has_kernel(scan, device)
    chunk = min(options.get("chunk_size", CHUNK), CHUNK)
    plan: _ScanPlan = rows.once(_plan_scan, chunk, scan.bounds if is_fused else None, device)
    # One lookup for all calls, because the backward pass of each lookup allocates a gradient for the whole pack.
    sizes = [planned.size for planned in plan.calls]
    inputs = {name: rows.select(leading[name][0], plan.inputs).split(sizes) for name in scan.by_token}
    stored = cached_states(call.mixer) if rows.pack.cache_use == "read" else {}
    states, outputs = {rows.total + token: state for token, state in stored.items()}, []
    for number, (pieces, length) in enumerate(plan.calls):
        shape = (len(pieces), length) if length else (1, -1)
        own = {name: parts[number].unflatten(0, shape) for name, parts in inputs.items()}
        wants_state = any(piece.keeps_state for piece in pieces)
        first = None if pieces[0].after == START else torch.stack([states[piece.after] for piece in pieces])
        changed: dict[str, Any] = {
            scan.first_state: first,
            scan.wants_state: wants_state,
            scan.bounds: plan.bounds[number],
        }
        if not is_fused:
            changed["chunk_size"] = min(chunk, length)
        result = original(*(leading | own).values(), **options | changed)
        is_pair = isinstance(result, tuple)
        outputs.append((result[0] if is_pair else result).flatten(0, 1))
        if wants_state:
            last_states = zip(pieces, result[1].unbind(), strict=True)
            states |= {int(piece.tokens[-1]): state for piece, state in last_states if piece.keeps_state}
    output = torch.cat(outputs).index_select(0, plan.places)
    if ends := rows.pack.prefix_ends:
        output = keeping_states(
            call.mixer, rows.pack.cache_use, ends, torch.stack([states[end] for end in ends]), output
        )
    # The delta rule always returns a pair, and Mamba's scan only if the last state is wanted.
    return (output[None], None) if scan.bounds == "cu_seqlens" else output[None]
