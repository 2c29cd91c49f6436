"""Monte Carlo arithmetic: a forward pass in which every matrix product is rounded another way, at random.

A kernel that sums in another order changes the last bit of some results. How far such changes move a model's outputs
depends on its weights and its depth, so the checks make the changes on purpose and measure the effect.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ds_toolkit.checks.products import is_product

_TF32_EPSILON = 2.0**-10
# The largest relative change, in units of the type's epsilon. Neighbouring floats are 0.5 to 1 epsilon apart, so a
# change of more than 0.5 can reach the next float from any value.
_AMPLITUDE = 0.75


class Jitter(TorchFunctionMode):
    """Randomly changes the result of each matrix product by about its last bit.

    The same seed gives the same changes on all ranks.
    """

    def __init__(self, seed: int, uses_tf32: bool) -> None:
        super().__init__()
        self._seed, self._uses_tf32 = seed, uses_tf32
        # Separate generators leave the run's random state unchanged.
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self.moved(result) if is_product(func, args, result) else result

    def moved(self, values: Tensor) -> Tensor:
        """Return the values after a small random change, rounded to their type again."""
        if values.device not in self._generators:
            self._generators[values.device] = torch.Generator(values.device).manual_seed(self._seed)
        limits = torch.finfo(values.dtype)
        is_tf32 = self._uses_tf32 and values.dtype == torch.float32
        reach = _AMPLITUDE * (_TF32_EPSILON if is_tf32 else limits.eps)
        change = torch.empty_like(values, dtype=torch.float32)
        change.uniform_(-reach, reach, generator=self._generators[values.device])
        # The first clamp is needed because floats below the smallest normal number are evenly spaced. The second keeps
        # fp16's largest value from becoming infinite.
        change.mul_(values.abs().clamp_(min=limits.smallest_normal)).add_(values).clamp_(limits.min, limits.max)
        return change.to(values.dtype).where(values.isfinite(), values)
