"""Pack rows for an encoder-decoder: the sources form one sequence, and the targets form another.

No variable-length kernel supports T5's position bias, so attention is called separately for each "band" of rows. On a
CPU, a band is one row. On a GPU, a kernel launch for each row would be slow, so a band is several consecutive rows of
similar length, padded to the same length. Only attention sees that padding.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from ds_toolkit.compat.torch.private import forward_pre_hooks

# By device type: a band's shortest source must be longer than this fraction of its longest source.
BAND_FILL = {"cpu": 1.0, "cuda": 0.8}


class UnpackableError(Exception):
    """The model cannot run on packed rows. The message gives the reason."""


class PairedPack(NamedTuple):
    """The length of each row's source and target, in a packed micro-batch for an encoder-decoder."""

    sources: list[int]
    targets: list[int]


def _to_device(values: Any, device: torch.device) -> Tensor:
    """Copy an array to a device. A copy to a GPU goes through pinned memory, so that it does not block."""
    tensor = torch.tensor(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Band(NamedTuple):
    """Consecutive packed rows that go through one attention call. Several rows are padded to the same length."""

    tokens: int
    # `taken` and `is_real` are (row, position): the index of the token to take, and whether it is not padding. `real`
    # holds the flat indices of the positions that are not padding.
    taken: Tensor | None = None
    is_real: Tensor | None = None
    real: Tensor | None = None

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Band":
        if len(lengths) == 1:
            return cls(lengths[0])
        is_real = np.arange(max(lengths)) < np.array(lengths)[:, None]
        arrays = (is_real.cumsum().reshape(is_real.shape) - 1, is_real, np.flatnonzero(is_real))
        return cls(sum(lengths), *(_to_device(array, device) for array in arrays))

    def padded(self, states: Tensor) -> Tensor:
        """Convert packed states (1, head, token, width) to padded states (row, head, position, width)."""
        return states if self.taken is None else states[0][:, self.taken.to(states.device)].transpose(0, 1)

    def unpadded(self, output: Tensor) -> Tensor:
        return output if self.real is None else output.flatten(0, 1).index_select(0, self.real.to(output.device))[None]


@dataclass(frozen=True)
class PairedRows:
    """The boundaries of packed rows for an encoder's attention, a decoder's self-attention, or cross-attention.

    This object is passed to the layers in place of their attention mask. It divides the rows into bands: runs of
    consecutive rows that go through one attention call.
    """

    queries: list[Band]
    keys: list[Band]
    is_causal: bool
    longest_query: int


class PairedMasks:
    """Replaces transformers' mask function for one forward pass of an encoder-decoder on packed rows.

    Each call returns the rows' boundaries, as `PairedRows`, instead of a mask.
    """

    def __init__(self, pack: PairedPack) -> None:
        self.pack, self.is_decoding = pack, False
        self.bands: list[list[Band]] = []

    def _cut(self, device: torch.device) -> list[list[Band]]:
        groups, fill = [[0]], BAND_FILL["cpu" if device.type == "cpu" else "cuda"]
        for row in range(1, len(self.pack.sources)):
            lengths = [self.pack.sources[member] for member in (*groups[-1], row)]
            if min(lengths) <= fill * max(lengths):
                groups.append([])
            groups[-1].append(row)
        return [[Band.of([lengths[row] for row in group], device) for group in groups] for lengths in self.pack]

    def __call__(self, request: dict[str, Any]) -> PairedRows:
        is_causal = request["mask_function"] is causal_mask_function
        if not (is_causal or request["mask_function"] is bidirectional_mask_function):
            raise UnpackableError("the model's masks are neither full nor causal")
        # A full mask after the causal one is for cross-attention. Sizes cannot tell it from the encoder's mask, because
        # the sources and the targets may have the same number of tokens.
        self.is_decoding |= is_causal
        self.bands = self.bands or self._cut(torch.device(request["device"]))
        sources, targets = self.bands
        if not self.is_decoding:
            return PairedRows(sources, sources, False, max(self.pack.sources))
        return PairedRows(targets, targets if is_causal else sources, is_causal, max(self.pack.targets))


def attend_by_band(module: nn.Module, states: tuple[Tensor, ...], rows: PairedRows, options: dict[str, Any]) -> Tensor:
    sides, bias, outputs = (rows.queries, rows.keys, rows.keys), options.get("position_bias"), []
    parts = (tensor.split([band.tokens for band in bands], dim=2) for tensor, bands in zip(states, sides, strict=True))
    # Slice a trained bias in fp32, because autograd sums the bands' gradients in the dtype of the sliced tensor.
    whole_bias = bias.float() if bias is not None and bias.requires_grad else bias
    for queries, keys, query, key, value in zip(rows.queries, rows.keys, *parts, strict=True):
        query, key, value = queries.padded(query), keys.padded(key), keys.padded(value)
        # Causal attention needs no padding mask, because padding follows a row's own tokens and no real query sees it.
        mask = None if keys.is_real is None or rows.is_causal else keys.is_real[:, None, None].to(key.device)
        band_bias = None
        if bias is not None and whole_bias is not None and bias.numel():
            band_bias = whole_bias[..., : query.shape[2], : key.shape[2]].to(bias.dtype)
        band_options: dict[str, Any] = options | {"is_causal": rows.is_causal, "position_bias": band_bias}
        outputs.append(queries.unpadded(sdpa_attention_forward(module, query, key, value, mask, **band_options)[0]))
    return torch.cat(outputs, dim=1)


def bound_relative_biases(model: nn.Module) -> None:
    """Make T5's attention build its position bias for the longest row of a pack, instead of for the whole pack."""
    for module in model.modules():
        if hasattr(module, "has_relative_attention_bias") and _give_bias not in forward_pre_hooks(module).values():
            module.register_forward_pre_hook(_give_bias, with_kwargs=True)


def _give_bias(module: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    rows = options.get("mask")
    if not isinstance(rows, PairedRows) or options.get("position_bias", True) is not None:
        return None
    if module.has_relative_attention_bias:
        bias = module.compute_bias(rows.longest_query, rows.longest_query, device=arguments[0].device)
    else:
        # An empty tensor replaces the zero bias that the layer would build.
        bias = arguments[0].new_empty(0)
    return arguments, options | {"position_bias": bias}


@contextmanager
def restarting_positions(model: Any, pack: PairedPack) -> Iterator[None]:
    """Make an encoder-decoder's position ids restart at 0 with each packed row, inside the `with` block.

    This affects only a model that has a table of position embeddings, as BART does.
    """

    def give(lengths: list[int], table: nn.Embedding, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        positions = np.concatenate([*map(np.arange, lengths)])
        return arguments, options | {"position_ids": _to_device(positions, table.weight.device)}

    with ExitStack() as undo:
        for stack, lengths in zip((model.get_encoder(), model.get_decoder()), pack, strict=True):
            table = getattr(stack, "embed_positions", None)
            if isinstance(table, nn.Embedding) and "position_ids" in inspect.signature(type(table).forward).parameters:
                undo.enter_context(table.register_forward_pre_hook(partial(give, lengths), with_kwargs=True))
        yield
