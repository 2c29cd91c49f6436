"""Run inference on a model that is split into pipeline stages, as if each rank had the whole model.

Inside the `relay` context, every rank makes the same call, and the rank that holds a module broadcasts that module's
output. Evaluation and `generate` therefore work unchanged.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer

from ds_toolkit.compat.patching import patched
from ds_toolkit.compat.torch.private import tree_leaves, tree_map, tree_map_only
from ds_toolkit.models.inspect.anatomy import by_slot
from ds_toolkit.models.load.build import base_model
from ds_toolkit.parallel.stage import Stage, skipped


@contextmanager
def relay(stage: Stage, ranks: list[int], group: Any, device: torch.device) -> Iterator[None]:
    """Within the `with` block, make a call of the model run through all pipeline stages and return on every rank.

    This is for inference only. `ranks` lists the rank of each stage of this pipeline, in order, and `group` is their
    process group.
    """
    anatomy, base = stage.anatomy, base_model(stage.model)
    owners = [number for number, span in enumerate(stage.spans) for _ in span]

    def share(output: Any, owner: int) -> Any:
        is_mine = owner == stage.index
        spec = [tree_map(lambda v: v.to("meta") if isinstance(v, Tensor) else None, output) if is_mine else None]
        dist.broadcast_object_list(spec, ranks[owner], group)
        if isinstance(spec[0], Exception):
            raise spec[0]
        if not is_mine:
            output = tree_map_only(Tensor, lambda v: torch.empty(v.shape, dtype=v.dtype, device=device), spec[0])
        for value in tree_leaves(output):
            if isinstance(value, Tensor):
                dist.broadcast(value.contiguous(), ranks[owner], group)
        return output

    def call(index: int, block: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        info, slots = anatomy.blocks[index], by_slot(arguments, options)
        if owners[index] == stage.index:
            try:
                output = block(*arguments, **options)
            except Exception as error:
                # The other stages are waiting for this result. Send them the error, so that all ranks take the same
                # path if a start-up check catches it.
                dist.broadcast_object_list([error], ranks[stage.index], group)
                raise
        else:
            output = skipped(info, slots)
            _lengthen_cache(slots, info.index)
        # Broadcast only if the next block is on another stage or in another stack, or if there is none.
        is_last_on_stage = index + 1 == stage.spans[owners[index]].stop
        if not is_last_on_stage and anatomy.blocks[index + 1].stack == info.stack:
            return output
        return share(output, owners[index])

    def share_result(owner: int, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        return share(output, owner)

    # The ranks of a replica must sample the same tokens.
    with ExitStack() as undo, torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed = torch.randint(2**31, (), device=device)
        dist.broadcast(seed, ranks[0], group)
        torch.manual_seed(int(seed))
        for part in anatomy.parts.keys() - anatomy.everywhere - {block.path for block in anatomy.blocks}:
            owner = next(number for number, parts in enumerate(stage.parts_by_stage) if part in parts)
            module = base.get_submodule(part)
            undo.enter_context(module.register_forward_hook(partial(share_result, owner), prepend=True))
            if part not in stage.parts_by_stage[stage.index]:
                undo.enter_context(patched(module, "forward", lambda *_, **__: None))
        undo.enter_context(stage.intercepting(call))
        yield


def _lengthen_cache(slots: dict[Any, Any], layer: int) -> None:
    """Append dummy entries to the KV cache of a layer that another pipeline stage runs.

    transformers derives positions and masks from the cache's length, so every layer's cache must grow with each token,
    even if this rank skips the layer. Only the length matters, so each dummy entry is a single zero.
    """
    cache = next((value for value in slots.values() if isinstance(value, Cache)), None)
    cache = getattr(cache, "self_attention_cache", cache)
    if cache is not None and (layer >= len(cache.layers) or isinstance(cache.layers[layer], DynamicLayer)):
        hidden = next(iter(slots.values()))
        marker = hidden.new_zeros(len(hidden), 1, hidden.shape[1], 1)
        cache.update(marker, marker, layer)
