"""Adapt a DeepSpeed engine while it is built: how it gathers and shards layers, and which tensors it leaves in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from transformers import PreTrainedModel

from ds_toolkit.compat.deepspeed.autotp import looking_inside_adapters
from ds_toolkit.compat.deepspeed.block_gather import gathering_by_block
from ds_toolkit.compat.deepspeed.expert_parallel import noticing_trained_experts
from ds_toolkit.compat.deepspeed.gloo_reduction import reduce_scatter_in_place
from ds_toolkit.compat.deepspeed.mixed_precision import sum_gradients_in_fp32
from ds_toolkit.compat.deepspeed.zero3 import gathered
from ds_toolkit.compat.deepspeed.zero3_startup import hooking_without_gather
from ds_toolkit.compat.transformers.fp32_modules import hold_in_fp32
from ds_toolkit.models.experts import release_gathered_experts
from ds_toolkit.models.inspect.blocks import blocks_of
from ds_toolkit.models.inspect.fp32_tensors import kept_in_fp32, name_without_adapter, take_unrounded
from ds_toolkit.models.load.build import DTYPES, base_model
from ds_toolkit.parallel.experts import exchange_tokens
from ds_toolkit.train.engine.rank_model import RankModel
from ds_toolkit.train.engine.tensors import RankTensors, window_of


@contextmanager
def adapting_engine(model: RankModel) -> Iterator[None]:
    """Adapt the DeepSpeed engine that is built inside this `with` block.

    This changes how the engine gathers and shards layers, and which tensors it keeps in fp32. The code in the `with`
    block must set `model.engine` and `model.optimizer`.
    """
    job, strategy = model.job, model.job.strategy
    exact_values = _take_fp32_values(model)
    if strategy.shards_parameters:
        reduce_scatter_in_place()
    with (
        gathering_by_block(blocks_of(model.network)) if strategy.shards_parameters else nullcontext(),
        hooking_without_gather() if strategy.shards_parameters else nullcontext(),
        looking_inside_adapters() if strategy.shards_tensors else nullcontext(),
        noticing_trained_experts() if strategy.shards_experts and not strategy.shards_parameters else nullcontext(),
    ):
        yield
    if exact_values is not None:
        _restore_fp32_values(model, exact_values)
    if strategy.shards_parameters and not job.settings.torch_compile:
        release_gathered_experts(model.network)
    if strategy.shards_experts:
        exchange_tokens(model.network)
    if job.train is not None and strategy.uses_deepspeed and job.settings.precision != "fp32":
        sum_gradients_in_fp32(model.engine)


def _take_fp32_values(model: RankModel) -> dict[str, torch.Tensor | None] | None:
    """Return, by name, the fp32 values of the tensors that the model's architecture must keep in fp32.

    Call this before DeepSpeed casts the model to half precision. A value is None if this rank does not have it. The
    whole result is None, on every rank, if DeepSpeed will cast no such tensor.
    """
    job, base = model.job, base_model(model.network)
    is_cast = job.strategy.uses_deepspeed and isinstance(base, PreTrainedModel)
    if not (is_cast and (kept := kept_in_fp32(base, DTYPES[job.settings.precision]))):
        return None
    tensors = model.network.state_dict(keep_vars=True)
    return {name: take_unrounded(tensor) for name, tensor in tensors.items() if name_without_adapter(name) in kept}


@torch.no_grad()
def _restore_fp32_values(model: RankModel, values: dict[str, torch.Tensor | None]) -> None:
    """Put back the fp32 `values` of tensors that DeepSpeed has cast to half precision.

    A frozen tensor becomes fp32 again. For a trained tensor, the values go into the optimizer's master weights.
    """
    job, masters = model.job, {}
    # Read the state dict again, because the engine may have replaced layers.
    for name, tensor in model.network.state_dict(keep_vars=True).items():
        if name not in values or not tensor.is_floating_point():
            continue
        if not tensor.requires_grad or job.train is None:
            owner_path, _, attribute = name.rpartition(".")
            owner = model.network.get_submodule(owner_path)
            hold_in_fp32(owner, attribute)
            if (whole := values[name]) is not None:
                with gathered([tensor], write=True):
                    local = window_of(tensor, owner).cut_from(whole)
                    tensor.copy_(local[: tensor.numel()].view(tensor.shape))
        elif (whole := values[name]) is not None:
            masters[name] = whole
    # Setting masters is collective, so a pipeline stage that has none of these tensors must take part too.
    if job.world.maximum(len(masters)):
        RankTensors(model, across_stages=False).assign_masters(masters)
