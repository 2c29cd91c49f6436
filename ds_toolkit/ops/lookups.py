"""Sum in fp32 the gradient of a lookup that reads some entries many times, such as a frequent token's embedding.

PyTorch adds the gradients of repeated indices one at a time, in the tensor's dtype. In bf16 that is inaccurate, because
a sum stops growing once it is 256 times as large as a term. So a backward hook first sums each index's gradients in
fp32. The hook gives the total to one occurrence of the index and zeros to the other occurrences, so that PyTorch's own
sum has nothing left to round.

This briefly takes 8 bytes for each element that was looked up, and needs no fp32 copy of the table.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ds_toolkit.ops import tied_embedding


def index_select(source: Tensor, dim: int, indices: Tensor) -> Tensor:
    """`Tensor.index_select`, with the gradients of repeated indices summed in fp32."""
    return _summing_repeats(source.index_select(dim, indices), dim, indices, source.shape[dim])


def watch_lookups(model: nn.Module) -> None:
    """Make the trained embedding tables, and the biases of fused experts, sum their gradients in fp32.

    These tensors need fp32 because many tokens look up the same entry, whose gradient is then a long sum. A table
    that is tied to the output head also shares the head's gradient tensor: see tied_embedding.py.
    """
    for module in model.modules():
        has_expert_biases = getattr(module, "has_bias", False) and type(module).__name__.endswith("Experts")
        is_table = isinstance(module, nn.Embedding | lora.Embedding) or has_expert_biases
        if is_table and any(parameter.requires_grad for parameter in module.parameters()):
            watcher = _LookupWatcher()
            module.register_forward_pre_hook(watcher.start)
            module.register_forward_hook(watcher.stop, prepend=True, always_call=True)


class _LookupWatcher(TorchFunctionMode):
    """Intercepts the embedding and index lookups in a module's forward pass, to sum their gradients in fp32.

    A hook on the module's inputs would not be enough, because a position embedding computes its indices inside its
    forward pass.
    """

    is_watching = False

    def start(self, *_: Any) -> None:
        # Skip compiled code, for which the compiler generates the backward pass.
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.is_watching = True
            self.__enter__()  # type: ignore[no-untyped-call]

    def stop(self, *_: Any) -> None:
        if self.is_watching:
            self.is_watching = False
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding and (rows := tied_embedding.look_up(*args, **kwargs)) is not None:
            return rows
        result = func(*args, **kwargs)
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
    """Rewrite a lookup's gradient, so that one occurrence of each repeated index has that index's total.

    The index's other occurrences get zeros. The totals are summed in fp32. `torch.unique` is avoided, because it would
    synchronise with the GPU.
    """
    flat = indices.flatten().long()
    # Among the positions with the same index, the one that `scatter_` writes last receives the sum.
    collectors = flat.new_empty(entries).scatter_(0, flat, torch.arange(len(flat), device=flat.device))[flat]
    terms = gradient.reshape(*gradient.shape[:dim], len(flat), *gradient.shape[dim + indices.dim() :]).float()
    totals = torch.zeros_like(terms).index_add_(dim, collectors, terms)
    del terms
    return totals.to(gradient.dtype).reshape(gradient.shape)
