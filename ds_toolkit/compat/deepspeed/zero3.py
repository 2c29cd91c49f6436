"""Reaching parameters that ZeRO-3 has sharded. On any other model these do nothing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Size, Tensor, nn

from ds_toolkit.errors import is_shared

# Stands among a parameter's active modules, whose ids count from zero; DeepSpeed releases no parameter that has one.
_HOLDER = -1


def is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def full_shape(parameter: Tensor) -> Size:
    """A parameter's whole shape. A sharded one reports itself as empty."""
    return Size(getattr(parameter, "ds_shape", parameter.shape))


def unsharded_construction() -> AbstractContextManager[Any]:
    """Build models whole within this.

    While a ZeRO-3 config lives, transformers builds every model in shards, even one without weights.
    """
    return patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", None)


def builds_in_shards() -> bool:
    """Whether a ZeRO-3 config lives."""
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

    return bool(is_deepspeed_zero3_enabled())


def sharder() -> Callable[[list[nn.Parameter]], None] | None:
    """A function that shards whole parameters on all ranks together, while a ZeRO-3 config lives."""
    from transformers.integrations.deepspeed import deepspeed_config

    if not builds_in_shards():
        return None
    import deepspeed

    # DeepSpeed hands the function out only on a parameter that it has sharded.
    with deepspeed.zero.Init(config_dict_or_path=deepspeed_config()):
        first: Any = nn.LayerNorm(1).weight
    return first.convert_to_zero_parameters  # type: ignore[no-any-return]


def saving_views_by_place(parameters: list[nn.Parameter]) -> AbstractContextManager[Any]:
    """Save views of these parameters for the backward pass by their places, since a view keeps a gathered one whole."""
    owners = {parameter.untyped_storage().data_ptr(): parameter for parameter in parameters}

    def pack(tensor: Tensor) -> Any:
        owner = owners.get(tensor.untyped_storage().data_ptr())
        if owner is None or not 0 <= (offset := tensor.storage_offset() - owner.storage_offset()) < owner.numel():
            return tensor.detach()
        return owner, tensor.shape, tensor.stride(), offset

    def unpack(saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        owner, shape, strides, offset = saved
        view: Tensor = owner.detach().as_strided(shape, strides, owner.storage_offset() + offset)
        return view

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def stock_linear() -> AbstractContextManager[Any]:
    """Undo ZeRO-3's replacement of `F.linear`, whose backward pass asks questions that a compiled graph cannot."""
    return patch("torch.nn.functional.linear", torch._C._nn.linear)


def gathered(parameters: Iterable[Tensor], *, write: bool = False) -> AbstractContextManager[Any]:
    """Make parameters whole, on all ranks together. With `write`, the first rank's changes are kept."""
    sharded = [parameter for parameter in parameters if is_sharded(parameter)]
    if not sharded:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(sharded, modifier_rank=0 if write else None)  # type: ignore[no-any-return]


def _sharding(engine: nn.Module) -> Any:
    optimizer: Any = engine.optimizer
    return getattr(optimizer, "parameter_offload", optimizer)


def _hold(parameters: list[Any], limit: int) -> None:
    if sum(parameter.ds_numel for parameter in parameters) <= limit:
        for parameter in parameters:
            parameter.ds_active_sub_modules.add(_HOLDER)


@contextmanager
def gathering_once(engine: nn.Module) -> Iterator[None]:
    """Keep parameters whole until a step's last micro-batch, whose backward pass releases each in turn.

    A model within both limits is whole at the end of every forward pass anyway, so this costs little memory.
    """
    parameters: list[Any] = [parameter for parameter in engine.parameters() if is_sharded(parameter)]
    if parameters:
        sharding = _sharding(engine)
        _hold(parameters, min(sharding._max_available_parameters_in_numel, sharding._max_reuse_distance_in_numel))
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.ds_active_sub_modules.discard(_HOLDER)


def stays_whole(engine: nn.Module) -> bool:
    """Whether `outside_training` keeps this model whole by itself."""
    sizes = [parameter.ds_numel for parameter in engine.parameters() if is_sharded(parameter)]  # type: ignore[attr-defined]
    return not sizes or sum(sizes) <= _sharding(engine)._max_available_parameters_in_numel


@contextmanager
def whole_model(engine: nn.Module) -> Iterator[None]:
    """Within `outside_training`, gather every parameter now, so that each rank can run as many passes as it likes."""
    if not any(map(is_sharded, engine.parameters())):
        yield
        return
    coordinator = _sharding(engine).get_param_coordinator()
    for module in (each for each in engine.modules() if "ds_id" in vars(each)):
        coordinator.fetch_sub_module(module, forward=True)
    # `reset_step` compares the order of modules with that of the other ranks.
    hooks: dict[str, Any] = dict.fromkeys(
        ("fetch_sub_module", "release_sub_module", "reset_step"), lambda *_, **__: None
    )
    with patch.multiple(coordinator, **hooks):
        yield


def own_part(parameter: Tensor) -> Tensor:
    """The tensor in which this rank keeps its share of a parameter: a shard, or the parameter itself."""
    return getattr(parameter, "ds_tensor", parameter)


@contextmanager
def outside_training(engine: nn.Module) -> Iterator[None]:
    """Run forward passes between steps without spoiling ZeRO-3's prefetching, or gathering for every token.

    DeepSpeed prefetches by the order of modules in the last pass, which a forward-only pass leaves incomplete. It also
    releases each parameter after use; a model within `stage3_max_live_parameters` is kept whole here instead.
    """
    parameters: list[Any] = [parameter for parameter in engine.parameters() if is_sharded(parameter)]
    if not parameters:
        yield
        return
    offload = _sharding(engine)
    coordinator = offload.get_param_coordinator()

    def forget_order() -> None:
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()

    forget_order()
    _hold(parameters, offload._max_available_parameters_in_numel)

    def release() -> None:
        forget_order()
        offload.partition_all_parameters()

    try:
        yield
    except Exception as error:
        # A save follows. After any other error the ranks are out of step, and releasing could wait for ever.
        if is_shared(error):
            release()
        raise
    release()
