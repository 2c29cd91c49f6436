"""Giving back the fp32 values that DeepSpeed rounds when it casts a model to half precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ds_toolkit.compat.deepspeed.zero3 import gathered
from ds_toolkit.compat.transformers.fp32_modules import hold_in_fp32
from ds_toolkit.models.inspect.fp32_tensors import kept_in_fp32, name_without_adapter, take_unrounded
from ds_toolkit.models.load.build import DTYPES, base_model
from ds_toolkit.train.optimizer_shards import window_of
from ds_toolkit.train.tensors import RankTensors, names_of

if TYPE_CHECKING:
    from ds_toolkit.train.trainer import StepTrainer


@contextmanager
def keeping_fp32_weights(trainer: "StepTrainer") -> Iterator[None]:
    """Have an engine that is built within this round none of the tensors that the model keeps in fp32.

    A frozen one stays in fp32. A trained one gets its exact values as its master weights.
    """
    job, base = trainer.job, base_model(trainer.network)
    is_cast = job.strategy.uses_deepspeed and isinstance(base, PreTrainedModel)
    kept = kept_in_fp32(base, DTYPES[job.settings.precision]) if is_cast else set()
    if not kept:
        yield
        return
    tensors = trainer.network.state_dict(keep_vars=True)
    values = {name: take_unrounded(tensor) for name, tensor in tensors.items() if name_without_adapter(name) in kept}
    yield
    masters = {}
    # Looked up anew, since the engine may have replaced layers.
    for path, tensor in trainer.network.state_dict(keep_vars=True).items():
        name = trainer.expert_shards.original_name(path) if trainer.expert_shards else path
        if name not in values or not tensor.is_floating_point():
            continue
        if not tensor.requires_grad or job.train is None:
            _restore(trainer, path, tensor, values[name])
        elif (whole := values[name]) is not None:
            masters[name] = whole
    # Each stage has tensors of its own, and all ranks must publish their masters together.
    if job.world.maximum(len(masters)):
        names = names_of(trainer.network, trainer.expert_shards)[0]
        RankTensors(trainer.rank_state(), job, names).assign_masters(masters)


@torch.no_grad()
def _restore(trainer: "StepTrainer", path: str, tensor: Tensor, whole: Tensor | None) -> None:
    """Hold a frozen tensor in fp32 again, with this rank's part of these values."""
    owner_path, _, slot = path.rpartition(".")
    owner = trainer.network.get_submodule(owner_path)
    hold_in_fp32(owner, slot)
    if whole is not None:
        with gathered([tensor], write=True):
            own = window_of(tensor, owner, trainer.job.dims).cut_from(whole)
            tensor.copy_(own[: tensor.numel()].view(tensor.shape))
