"""Controls how a forward pass rounds its matrix products, so that the start-up checks can tell rounding from faults.

`Jitter` changes the rounding at random, to measure its effect. `Routing` makes two passes round in the same way.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PRODUCTS = {
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "grouped_mm"),
    # The operators of bitsandbytes.
    *("gemm_4bit", "gemv_4bit"),
}
_TF32_EPSILON = 2.0**-10
# The largest relative change, in units of the type's epsilon. Neighbouring floats are 0.5 to 1 epsilon apart, so a
# change of more than 0.5 can reach the next float from any value.
_AMPLITUDE = 0.75


def _name_of(function: Any) -> str:
    """Return a function's bare name: `matmul` for `__matmul__`, and `mm` for the operator `mm.default`."""
    return str(getattr(function, "__name__", "")).partition(".")[0].strip("_")


def _is_product(function: Any, arguments: tuple[Any, ...], result: Any) -> bool:
    """Whether a call of a torch function was a floating-point matrix product, whose rounding depends on the kernel."""
    if _name_of(function) not in _PRODUCTS or not (isinstance(result, Tensor) and result.is_floating_point()):
        return False
    # Rotary embeddings get their angles from an outer product, which sums nothing.
    return not (_name_of(function) == "matmul" and arguments[0].shape[-1] == 1)


class Jitter(TorchFunctionMode):
    """A context in which the result of each matrix product is randomly changed by about its last bit.

    A kernel that sums in another order causes changes of that size. Their effect on the outputs depends on the model's
    weights and depth, so the checks make such changes on purpose and measure the effect (Monte Carlo arithmetic). The
    same seed gives the same changes on all ranks.
    """

    def __init__(self, seed: int, uses_tf32: bool) -> None:
        super().__init__()
        self.seed, self._uses_tf32 = seed, uses_tf32
        # Separate generators leave the run's random state unchanged.
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self.moved(result) if _is_product(func, args, result) else result

    def moved(self, values: Tensor) -> Tensor:
        """Return `values` with a random change of about one last bit each, in their original dtype."""
        if values.device not in self._generators:
            self._generators[values.device] = torch.Generator(values.device).manual_seed(self.seed)
        limits = torch.finfo(values.dtype)
        is_tf32 = self._uses_tf32 and values.dtype == torch.float32
        reach = _AMPLITUDE * (_TF32_EPSILON if is_tf32 else limits.eps)
        change = torch.empty_like(values, dtype=torch.float32)
        change.uniform_(-reach, reach, generator=self._generators[values.device])
        # The first clamp is needed because floats below the smallest normal number are evenly spaced. The second keeps
        # fp16's largest value from becoming infinite.
        change.mul_(values.abs().clamp_(min=limits.smallest_normal)).add_(values).clamp_(limits.min, limits.max)
        return change.to(values.dtype).where(values.isfinite(), values)


class _Choice(NamedTuple):
    """The input scores and the selected indices of one `topk` call, such as a router's choice of experts."""

    scores: Tensor
    indices: Tensor


class Routing(TorchFunctionMode):
    """A context that records a forward pass's `topk` choices, and the shapes of its matrix products.

    A mixture of experts uses `topk` to send tokens to experts. An expert's kernel, and so its rounding, depends on how
    many tokens the expert gets. Changing one token can therefore change the rounding of all tokens. To prevent that,
    pass the `Routing` of a previous pass as `earlier`. The new pass is then forced to repeat the recorded choices.
    """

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
        if _is_product(func, args, result):
            ends = kwargs.get("offs")
            self.sizes.append((result.shape, [] if ends is None else ends.tolist()))
        elif _name_of(func) == "topk":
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
