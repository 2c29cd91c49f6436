"""Locates a rank's share of the experts in the whole tensors that a checkpoint stores."""

from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn

from ds_toolkit.checkpoints.pieces import Window
from ds_toolkit.compat.deepspeed.zero3 import full_shape
from ds_toolkit.models.experts import SHARD, called_experts


def expert_windows(model: nn.Module) -> dict[Tensor, Window]:
    """Return where each parameter of the model's divided experts lies in the parameter of all experts."""
    windows: dict[Tensor, Window] = {}
    for called, experts in called_experts(model):
        if not (shard := getattr(experts, SHARD, None)):
            continue
        wrappers = (module for module in called.modules() if isinstance(module, ParamWrapper))
        interleaved = {weight for wrapper in wrappers for weight in wrapper.lora_B.parameters()}
        for weight in called.parameters():
            rows, *rest = shape = full_shape(weight)
            if weight in interleaved:
                # The columns of LoRA's B go over the experts once for each of the adapter's ranks.
                own = experts.num_experts
                windows[weight] = Window((rows, shard.size * rest[0]), 0, shard.index * own, own, rest[0] // own)
            else:
                windows[weight] = Window((shard.size * rows, *rest), shard.index * rows, 0, shape[1:].numel())
    return windows
