"""Flash attention for a peer's packed rows, on a machine without the flash-attn package.

With SDPA alone, TRL would pay for a mask over each whole pack. This gives it the kernel that torch ships, as ours has.
"""

from typing import Any

import torch
import transformers
from torch import Tensor


def attention_for_packs() -> str | None:
    """The fastest `attn_implementation` for packed rows that needs no network."""
    if transformers.utils.is_flash_attn_2_available():
        return "flash_attention_2"
    if not torch.cuda.is_available():
        return None
    transformers.AttentionInterface.register("varlen", _attend)
    return "varlen"


def _attend(_module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **options: Any) -> tuple[Tensor, None]:
    states = (each.transpose(1, 2).flatten(0, 1).to(torch.bfloat16) for each in (query, key, value))
    rows = (options[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    output, *_ = torch.ops.aten._flash_attention_forward(*states, *rows, 0.0, True, False, scale=options["scaling"])
    return output.unflatten(0, (len(query), -1)), None
