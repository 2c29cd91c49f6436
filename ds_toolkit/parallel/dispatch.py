"""Naive model parallelism in one process: put modules on several devices, and move their inputs with hooks.

accelerate's `dispatch_model` is not used, because it copies every argument at every module. In an encoder-decoder
model, it would copy the encoder's whole output for each decoder layer and each generated token. The hooks in this file
copy a tensor to a device only once.
"""

from collections import UserDict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar, cast

import torch
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ds_toolkit.compat.torch.private import buffer_slots, in_place_version, parameter_slots
from ds_toolkit.errors import UserError
from ds_toolkit.models.inspect.anatomy import TypicalRow, trace_anatomy
from ds_toolkit.models.inspect.meta_model import traceable_meta_model
from ds_toolkit.models.load.build import base_model
from ds_toolkit.parallel.device_map import Footprint, Placement, automatic_placement, explicit_placement
from ds_toolkit.utils import hardware

Module = TypeVar("Module", bound=nn.Module)


def parallelize(
    model: Module,
    device_map: Mapping[Any, Any] | None = None,
    devices: Sequence[str | int | torch.device] | None = None,
) -> Module:
    """Spread a Hugging Face model over `devices` (by default every GPU), in place, for training or generation.

    `device_map` maps an index into `devices` to that device's layers, as in `{0: [0, 1], 1: [2, 3]}`. An
    encoder-decoder needs one such map under "encoder" and one under "decoder". Without a `device_map`, the layers are
    divided according to the devices' free memory, leaving room for training.

    Inputs may be on any device, and outputs are on `model.main_device`. Create the optimizer after this call.
    """
    targets = [torch.device(device) for device in devices or ()] or hardware.visible_gpus()
    if not targets:
        raise UserError(
            "There is no GPU to spread the model over. On CPU ranks, use `train --strategy mp --devices N`."
        )
    if any(device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count() for device in targets):
        raise UserError(f"Of the devices {devices}, only {torch.cuda.device_count()} GPUs exist. Name only those GPUs.")
    base = base_model(model)
    anatomy = trace_anatomy(traceable_meta_model(type(base), base.config), TypicalRow())
    if device_map is not None:
        placement = explicit_placement(anatomy, device_map, len(targets))
    else:
        targets = targets[: len(anatomy.blocks)]
        placement = automatic_placement(anatomy, [hardware.free_bytes(device) for device in targets], Footprint())
    place(model, placement, targets)
    return model


def deparallelize(model: Module) -> Module:
    """Undo `parallelize`, and bring the model to the CPU."""
    if _remove_hooks(model):
        model.cpu()
        torch.cuda.empty_cache()
    return model


def placement_table(model: nn.Module) -> str:
    """Return a table of the blocks and modules on each device of a parallelised model."""
    table = vars(base_model(model)).get("ds_toolkit_placement_table")
    if table is None:
        raise UserError("This model is not spread over devices. Call parallelize(model) first.")
    return str(table)


def _remove_hooks(model: nn.Module) -> bool:
    base = base_model(model)
    if "ds_toolkit_hooks" not in vars(base):
        return False
    base.ds_toolkit_hooks.close()
    if base.config.is_encoder_decoder:
        # `generate` adds an accelerate hook to the encoder of any model that has a device map.
        remove_hook_from_module(base.get_encoder())
    del base.ds_toolkit_hooks, base.ds_toolkit_placement_table, base.main_device, base.hf_device_map
    return True


def place(model: nn.Module, placement: Placement, devices: list[torch.device]) -> None:
    """Move each part of the model to its device, and add the hooks that move inputs and outputs."""
    _remove_hooks(model)
    base, mover, hooks = base_model(model), _InputMover(), ExitStack()
    # transformers and accelerate do not move a model that has this attribute.
    base.hf_device_map = {part: devices[index] for part, index in placement.part_devices().items()}
    device_of = {base.get_submodule(part): device for part, device in base.hf_device_map.items()}
    main = devices[placement.devices[0]]
    head_device = device_of.get(base.get_output_embeddings(), main)
    moved: dict[Tensor, Tensor] = {}

    def move(module: nn.Module, device: torch.device) -> None:
        device = device_of.get(module, device)
        for slots in (parameter_slots(module), buffer_slots(module)):
            for name, tensor in slots.items():
                if tensor is not None:
                    if tensor not in moved:
                        # A buffer of the top-level model, such as BART's bias, goes to the head's device, because it is
                        # added to the logits.
                        is_beside_head = module is base and slots is buffer_slots(module)
                        moved[tensor] = _on_device(tensor, head_device if is_beside_head else device)
                    slots[name] = moved[tensor]
        for child in module.children():
            move(child, device)

    move(base, main)
    # `generate` calls the encoder directly, so the encoder needs a hook too.
    entrances = [model, base, *([base.get_encoder()] if base.config.is_encoder_decoder else [])]
    for module, device in (dict.fromkeys(entrances, main) | device_of).items():
        hooks.enter_context(module.register_forward_pre_hook(partial(mover.bring_inputs, device), with_kwargs=True))
    for module in dict.fromkeys(entrances[:2]):
        hooks.enter_context(module.register_forward_hook(lambda _module, _inputs, output: mover.bring(output, main)))
    base.main_device, base.ds_toolkit_hooks = main, hooks
    base.ds_toolkit_placement_table = placement.table(devices, copies_tied_weights=False)


def _on_device(tensor: Tensor, device: torch.device) -> Tensor:
    copy = tensor.detach().to(device)
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy


class _InputMover:
    """Copies a module's inputs to the module's device.

    Each copy is cached for as long as its original tensor lives. A KV cache is not a tensor, so it is never copied, and
    each layer's keys and values stay on that layer's device.
    """

    def __init__(self) -> None:
        self.copies = WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _InputMover, ()

    def bring_inputs(self, device: torch.device, _module: nn.Module, arguments: Any, options: Any) -> Any:
        # Some blocks write into a `UserDict` argument for later blocks to read, so it must stay the same object.
        shared = {name: value for name, value in options.items() if isinstance(value, UserDict)}
        for mapping in shared.values():
            mapping.data.update(self.bring(mapping.data, device))
        others = {name: value for name, value in options.items() if name not in shared}
        return self.bring(arguments, device), self.bring(others, device) | shared

    def bring(self, nested: Any, device: torch.device) -> Any:
        return recursively_apply(self._copy, nested, device)

    def _copy(self, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.device == device:
            return tensor
        copies = self.copies.setdefault(tensor, {})
        stamp = (
            in_place_version(tensor),
            tensor.requires_grad and torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
        )
        if device not in copies or copies[device][1:] != (stamp, in_place_version(copies[device][0])):
            copy = tensor.to(device, copy=True)
            copies[device] = (copy, stamp, in_place_version(copy))
        return cast(Tensor, copies[device][0])
