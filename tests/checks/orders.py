"""Matrix products that sum in an order which depends on their row count, as a GPU's do. A CPU's hardly ever do."""

import random
from itertools import pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# "split" adds parts of the inner dimension in fp32. "rounded" rounds each part first, as cuBLAS may by default.
# "random" does that with a count of parts that it draws for each call, so that no pass can be repeated.
ORDERS = ("split", "rounded", "random")
_GROUPED = aten._grouped_mm.default
_PRODUCTS = (aten.mm.default, aten.addmm.default, _GROUPED)
# After so many changed products, no more are compared with the stock kernel's.
ENOUGH = 100


class OtherOrder(TorchDispatchMode):
    """It works below autocast and ZeRO-3's linear function, so it reaches every linear layer and every expert."""

    def __init__(self, order, seed=0):
        super().__init__()
        self.order, self.draws = order, random.Random(seed)
        # How many products it gave another result than the stock kernel's.
        self.changed = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func not in _PRODUCTS or args[0].dtype.itemsize != 2 or (func is _GROUPED and args[1].dim() != 3):
            return func(*args, **(kwargs or {}))
        if func is aten.mm.default:
            result = self.product(*args).to(args[0].dtype)
        elif func is aten.addmm.default:
            result = (args[0] + self.product(*args[1:])).to(args[0].dtype)
        else:
            result = args[0].new_zeros(len(args[0]), args[1].shape[-1])
            for weight, (start, end) in zip(args[1], pairwise([0, *args[2].tolist()]), strict=True):
                if end > start:
                    result[start:end] = self.product(args[0][start:end], weight)
        if self.changed < ENOUGH:
            self.changed += not torch.equal(result, func(*args, **(kwargs or {})))
        return result

    def product(self, left, right):
        count = self.draws.randint(1, 4) if self.order == "random" else 1 + len(left) % 4
        parts = zip(left.chunk(count, dim=1), right.chunk(count, dim=0), strict=True)
        if self.order == "split":
            return sum(one.float() @ other.float() for one, other in parts)
        return sum((one @ other).float() for one, other in parts)
