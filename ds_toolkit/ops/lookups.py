"""fp32 sums for the gradient of a lookup that reads some entries many times, such as a frequent token's embedding.

PyTorch adds the gradients of such repeats one at a time, in the tensor's own type. A sum in bf16 stops growing once it
is 256 times a term. A hook here first adds each entry's repeats up in fp32, gives the total to one of them and zeros to
the others, so that PyTorch's own backward pass has nothing left to round. That takes 8 bytes for each element that was
looked up, for a moment, and no fp32 copy of the table.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def index_select(source: Tensor, dim: int, indices: Tensor) -> Tensor:
    """`Tensor.index_select`, with the gradients of repeated indices summed in fp32."""
    return _summing_repeats(source.index_select(dim, indices), dim, indices, source.shape[dim])


def sum_table_gradients_in_fp32(model: nn.Module) -> None:
    """Do the same for the model's trained embedding tables, and for experts' biases, which each token looks up."""
    for module in model.modules():
        has_expert_biases = getattr(module, "has_bias", False) and type(module).__name__.endswith("Experts")
        is_table = isinstance(module, nn.Embedding | lora.Embedding) or has_expert_biases
        if is_table and any(parameter.requires_grad for parameter in module.parameters()):
            watcher = _LookupWatcher()
            module.register_forward_pre_hook(watcher.start)
            module.register_forward_hook(watcher.stop, prepend=True, always_call=True)


class _LookupWatcher(TorchFunctionMode):
    """Finds the lookups within a module's forward pass. Only that pass knows the indices of a table of positions."""

    is_watching = False

    def start(self, *_: Any) -> None:
        # A compiled graph has a backward pass of its own.
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.is_watching = True
            self.__enter__()  # type: ignore[no-untyped-call]

    def stop(self, *_: Any) -> None:
        if self.is_watching:
            self.is_watching = False
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is functional.embedding:
            indices, table = args[:2]
        elif func is Tensor.__getitem__ and isinstance(args[0], nn.Parameter) and _is_index_vector(args[1]):
            table, indices = args
        else:
            return result
        return _summing_repeats(result, 0, indices, len(table))


def _is_index_vector(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.int64 and index.dim() == 1


def _summing_repeats(selected: Tensor, dim: int, indices: Tensor, entries: int) -> Tensor:
    if selected.requires_grad and selected.dtype in (torch.bfloat16, torch.float16):
        selected.register_hook(partial(_merge_repeats, dim, indices, entries))
    return selected


def _merge_repeats(dim: int, indices: Tensor, entries: int, gradient: Tensor) -> Tensor:
    """Move the gradients of all repeats of an index to one of them. `torch.unique` would wait for the device."""
    flat = indices.flatten().long()
    # Of the places that have an index, whichever is written last collects for all.
    collectors = flat.new_empty(entries).scatter_(0, flat, torch.arange(len(flat), device=flat.device))[flat]
    terms = gradient.reshape(*gradient.shape[:dim], len(flat), *gradient.shape[dim + indices.dim() :]).float()
    totals = torch.zeros_like(terms).index_add_(dim, collectors, terms)
    del terms
    return totals.to(gradient.dtype).reshape(gradient.shape)
