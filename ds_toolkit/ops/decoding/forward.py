"""Run a stock decoder so that its attention layers read and write the shared cache.

Attention goes through a custom operator, which `torch.compile` does not look into. One compiled block therefore serves
every prefill and every decoding step, whatever the cache holds.
"""

import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from ds_toolkit.models.load.build import base_model
from ds_toolkit.ops.attention.packing import OwnAttention, masks_from, options_disabled_reason
from ds_toolkit.ops.attention.paired_packing import UnpackableError
from ds_toolkit.ops.decoding.cache import DecodingStep, Prefill

# The forward pass that is running, and the numbers of its attention layers.
_running: ContextVar[tuple[Prefill | DecodingStep, Iterator[int]]] = ContextVar("running")


@torch.library.custom_op("ds_toolkit::cached_attention", mutates_args=())
def _cached_attention(query: Tensor, key: Tensor, value: Tensor, window: int, scale: float | None) -> Tensor:
    running, layers = _running.get()
    with torch.autocast(query.device.type, enabled=False):
        return running.attend(next(layers), query, key, value, window, scale).contiguous()


@_cached_attention.register_fake
def _empty_output(query: Tensor, _key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


@dataclass(frozen=True)
class _ThroughCache(OwnAttention):
    # A sliding window's length, or 0.
    window: int

    def attend(self, module: nn.Module, states: list[Tensor], options: dict[str, Any]) -> Tensor:
        if reason := options_disabled_reason(module, options):
            raise UnpackableError(reason)
        if options.get("softcap") or options.get("s_aux") is not None:
            raise UnpackableError("the model's attention has a soft cap or sinks")
        by_token = [tensor.squeeze(0).transpose(0, 1) for tensor in states]
        return _cached_attention(*by_token, self.window, options.get("scaling"))[None]  # type: ignore[no-any-return]


def _mask_for(request: dict[str, Any]) -> _ThroughCache:
    reach = request.get("local_size") or 0
    if request.get("use_vmap") or reach == getattr(request["config"], "attention_chunk_size", None):
        raise UnpackableError("the model's mask is neither causal nor a sliding window")
    return _ThroughCache(reach)


class CachedForward:
    """Calls a model on a prefill or a decoding step. `enable_packing` must have succeeded on the model."""

    def __init__(self, model: Any) -> None:
        self._model = base_model(model)
        can_skip_logits = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        self._prefill_options = {"logits_to_keep": 1} if can_skip_logits else {}

    def __call__(self, running: Prefill | DecodingStep) -> Tensor:
        """Return the logits of a decoding step, as (slots, vocabulary). Those of a prefill have no use."""
        options = self._prefill_options if isinstance(running, Prefill) else {}
        token = _running.set((running, count()))
        try:
            with masks_from(_mask_for):
                inputs = {"input_ids": running.tokens[None], "position_ids": running.positions[None]}
                return self._model(**inputs, use_cache=False, **options).logits[0]  # type: ignore[no-any-return]
        finally:
            _running.reset(token)


class Replay:
    """Runs a function of GPU tensors with fixed shapes: once as it is, and from then on as a CUDA graph."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function, self._is_warm = function, False
        self._captured: tuple[Any, list[Tensor], Tensor] | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Return the function's result, which the next call overwrites."""
        if not self._is_warm:
            # The first call may compile kernels and allocate the cache, which a graph must not contain.
            self._is_warm = True
            return self._function(*inputs)
        if self._captured is None:
            graph, kept = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
            # Other threads, such as NCCL's watchdog and the one that pins batches, keep calling CUDA.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._captured = graph, kept, self._function(*kept)
        graph, kept, output = self._captured
        for target, tensor in zip(kept, inputs, strict=True):
            target.copy_(tensor)
        graph.replay()
        return output
