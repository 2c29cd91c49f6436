"""Making a mixture of experts run the same kernels in two passes whose tokens differ.

An expert's kernel, and with it the order of its sums, depends on how many tokens chose that expert. So a change to one
token can change how every other token is rounded. Reusing the first pass's routing prevents that.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ds_toolkit.checks.products import is_product, name_of


class _Choice(NamedTuple):
    """One call of `topk`."""

    scores: Tensor
    indices: Tensor


class Routing(TorchFunctionMode):
    """Records a pass's `topk` choices and the sizes of its products, and repeats the choices of an `earlier` pass."""

    def __init__(self, earlier: "Routing | None" = None) -> None:
        super().__init__()
        self._to_repeat = iter(earlier.choices if earlier else ())
        self.choices: list[_Choice] = []
        # For each matrix product: the result's shape and, for a grouped product, where each expert's rows end.
        self.sizes: list[tuple[torch.Size, list[int]]] = []
        # Whether reusing the earlier pass's routing may have hidden a dependence between tokens. That happens, for
        # example, when experts choose their tokens rather than tokens their experts.
        self.may_hide_dependence = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if is_product(func, args, result):
            ends = kwargs.get("offs")
            self.sizes.append((result.shape, [] if ends is None else ends.tolist()))
        elif name_of(func) == "topk":
            scores = args[0] if args else kwargs["input"]
            return self._choose(scores, args[2] if len(args) > 2 else kwargs.get("dim", -1), result)
        return result

    def _choose(self, scores: Tensor, dim: int, own: Any) -> Any:
        self.choices.append(_Choice(scores.clone(), own.indices.clone()))
        earlier = next(self._to_repeat, None)
        if earlier is None or (earlier.scores.shape, earlier.indices.shape) != (scores.shape, own.indices.shape):
            return own
        # If each token chooses its own experts, the unchanged tokens have the same scores as in the earlier pass. So if
        # all scores have changed, the routing may depend on other tokens.
        self.may_hide_dependence |= not (scores == earlier.scores).all(dim=dim).any()
        return type(own)((scores.gather(dim, earlier.indices), earlier.indices.clone()))
