"""Inspect, gather and release parameters that ZeRO-3 has sharded. These functions also accept unsharded models."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Size, Tensor, nn
from transformers.integrations import deepspeed as integration

from ds_toolkit.compat.patching import patched
from ds_toolkit.compat.torch.private import builtin_linear
from ds_toolkit.errors import is_shared

# A fake module id, which no real module has. DeepSpeed never releases a parameter while `ds_active_sub_modules` has an
# entry, so adding this id keeps the parameter gathered.
_HOLDER = -1
# The engines that are inside `with outside_training(...)`.
_outside_training: set[nn.Module] = set()


def is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def full_shape(parameter: Tensor) -> Size:
    """Return a parameter's unsharded shape. The `shape` of a sharded parameter is empty."""
    return Size(getattr(parameter, "ds_shape", parameter.shape))


def unsharded_construction() -> AbstractContextManager[Any]:
    """Build models unsharded inside the `with` block.

    While a ZeRO-3 config object exists, transformers shards every model that it builds, even one on the meta device.
    """
    return patched(integration, "_hf_deepspeed_config_weak_ref", None)


def builds_in_shards() -> bool:
    """Return whether a ZeRO-3 config object exists, so that transformers shards the models that it builds."""
    return bool(integration.is_deepspeed_zero3_enabled())


def sharder() -> Callable[[list[nn.Parameter]], None] | None:
    """Return a function that shards a list of parameters with ZeRO-3, or None if ZeRO-3 is not active.

    All ranks must call the returned function together.
    """
    if not builds_in_shards():
        return None
    import deepspeed

    # DeepSpeed exposes the function only as a method of a parameter that it has sharded, so shard a dummy.
    with deepspeed.zero.Init(config_dict_or_path=integration.deepspeed_config()):
        dummy: Any = nn.LayerNorm(1).weight
    return dummy.convert_to_zero_parameters  # type: ignore[no-any-return]


def saving_views_by_place(parameters: list[nn.Parameter]) -> AbstractContextManager[Any]:
    """Keep autograd from saving the data of views of these parameters, inside the `with` block.

    Autograd saves only a view's shape, strides and offset, and rebuilds the view in the backward pass. Otherwise the
    saved view would keep the gathered parameter in memory after ZeRO-3 has released the parameter.
    """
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
        return cast(Tensor, owner.detach().as_strided(shape, strides, owner.storage_offset() + offset))

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def stock_linear() -> AbstractContextManager[Any]:
    """Restore torch's own `F.linear` inside the `with` block.

    ZeRO-3 replaces that function with a version whose backward pass `torch.compile` cannot trace.
    """
    return patched(nn.functional, "linear", builtin_linear)


def gathered(parameters: Iterable[Tensor], *, write: bool = False) -> AbstractContextManager[Any]:
    """All-gather the parameters for a `with` block, which all ranks must enter.

    With `write`, the changes that rank 0 makes to the parameters inside the block are kept.
    """
    sharded = [parameter for parameter in parameters if is_sharded(parameter)]
    if not sharded:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(sharded, modifier_rank=0 if write else None)  # type: ignore[no-any-return]


def _sharding(engine: nn.Module) -> Any:
    optimizer: Any = engine.optimizer
    return getattr(optimizer, "parameter_offload", optimizer)


def _hold(parameters: list[Any], limit: int) -> None:
    """Keep DeepSpeed from releasing the parameters, if together they have at most `limit` elements."""
    if sum(parameter.ds_numel for parameter in parameters) <= limit:
        for parameter in parameters:
            parameter.ds_active_sub_modules.add(_HOLDER)


@contextmanager
def gathering_once(engine: nn.Module) -> Iterator[None]:
    """Keep ZeRO-3's parameters gathered inside the `with` block, so that a step's micro-batches gather them only once.

    Run the step's last backward pass after the `with` block, so that this pass releases the parameters.

    The parameters are kept only for a model no larger than `stage3_max_live_parameters` and
    `stage3_max_reuse_distance`. That costs little memory, because ZeRO-3 has all of such a model gathered at the end of
    a forward pass anyway.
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
    """Return whether all of the model's weights can stay on this rank during evaluation or generation.

    That is true without ZeRO-3, and under ZeRO-3 for a model within `stage3_max_live_parameters`.
    """
    sizes = [parameter.ds_numel for parameter in engine.parameters() if is_sharded(parameter)]  # type: ignore[attr-defined]
    return not sizes or sum(sizes) <= _sharding(engine)._max_available_parameters_in_numel


@contextmanager
def whole_model(engine: nn.Module) -> Iterator[None]:
    """Keep every ZeRO-3 parameter gathered inside the `with` block, so that a forward pass gathers nothing.

    The ranks may then run different numbers of forward passes. This function does not shard the parameters again. So
    use it only inside `with outside_training(...)`, which does that on exit.
    """
    if not any(map(is_sharded, engine.parameters())):
        yield
        return
    coordinator = _sharding(engine).get_param_coordinator()
    _forget_order(coordinator)
    for module in (module for module in engine.modules() if "ds_id" in vars(module)):
        coordinator.fetch_sub_module(module, forward=True)
    with (
        patched(coordinator, "fetch_sub_module", lambda *_, **__: None),
        patched(coordinator, "release_sub_module", lambda *_, **__: None),
        # Turn off `reset_step` too, because it runs a collective to compare the order of modules across ranks.
        patched(coordinator, "reset_step", lambda *_, **__: None),
    ):
        yield


def _forget_order(coordinator: Any) -> None:
    """Discard DeepSpeed's record of the order in which modules run. It refuses a fetch in any other order."""
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()


def own_part(parameter: Tensor) -> Tensor:
    """Return this rank's shard of a parameter, or the parameter itself if it is not sharded."""
    return getattr(parameter, "ds_tensor", parameter)


@contextmanager
def outside_training(engine: nn.Module) -> Iterator[None]:
    """Prepare ZeRO-3 for forward passes that have no backward pass, such as evaluation and generation.

    DeepSpeed records the order in which modules run, and prefetches their parameters in that order in later passes. A
    pass without a backward leaves the record incomplete, so the record is discarded before and after the `with` block.

    A model no larger than `stage3_max_live_parameters` also stays gathered until the block ends. Otherwise DeepSpeed
    would gather each parameter again for every generated token. If such blocks are nested, only the outermost counts.
    """
    parameters: list[Any] = [parameter for parameter in engine.parameters() if is_sharded(parameter)]
    if not parameters or engine in _outside_training:
        yield
        return
    offload = _sharding(engine)
    coordinator = offload.get_param_coordinator()

    _forget_order(coordinator)
    _hold(parameters, offload._max_available_parameters_in_numel)

    def release() -> None:
        _forget_order(coordinator)
        offload.partition_all_parameters()

    _outside_training.add(engine)
    try:
        yield
    except Exception as error:
        # If all ranks raise the error together, a checkpoint is saved next, so the parameters must be sharded again.
        # After any other error the ranks are no longer synchronised, and releasing could hang.
        if is_shared(error):
            release()
        raise
    finally:
        _outside_training.remove(engine)
    release()
