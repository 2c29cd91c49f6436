"""Keep ranks in step while they decode, for a model whose forward pass runs collectives, as under ZeRO-3."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from ds_toolkit.errors import UserError
from ds_toolkit.models.load.build import base_model


@contextmanager
def in_step_with_other_ranks(model: Any, device: torch.device, token: int) -> Iterator[None]:
    """Make all ranks run the same number of forward passes in the `with` block.

    A rank that finishes early, or fails with a `UserError`, runs passes on `token` until all ranks have finished.
    Otherwise the other ranks would hang in a collective.
    """
    base = base_model(model)

    def is_any_rank_busy(is_busy: bool) -> bool:
        flag = torch.tensor(int(is_busy), device=device)
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        return bool(flag)

    def announce(*_: Any) -> None:
        is_any_rank_busy(True)

    def keep_company() -> None:
        while is_any_rank_busy(False):
            base(input_ids=torch.tensor([[token]], device=device), use_cache=False)

    try:
        with base.register_forward_pre_hook(announce, prepend=True):
            yield
    except UserError:
        keep_company()
        raise
    keep_company()
