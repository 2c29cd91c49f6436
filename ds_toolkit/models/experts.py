"""A mixture's experts: finding them, and running them so that ranks agree and no whole copy of them is kept."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ds_toolkit.compat.deepspeed.zero3 import full_shape, saving_views_by_place
from ds_toolkit.compat.transformers.recomputation import is_checkpointed
from ds_toolkit.models import four_bit

_CHOSEN_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "top_k")


def fused_experts(model: nn.Module) -> dict[str, list[str]]:
    """The modules that store all of a layer's experts as one tensor, by path, each with the names of such tensors."""
    found = {}
    for path, module in model.named_modules():
        if type(module).__name__.endswith("Experts"):
            plain = [slot for slot, each in module.named_parameters(recurse=False) if len(full_shape(each)) == 3]
            found[path] = [*plain, *four_bit.formats_of(module)]
    return {path: slots for path, slots in found.items() if slots}


def expert_parameters(model: nn.Module) -> set[nn.Parameter]:
    """The parameters of routed experts, however they are stored, with those of any adapter on them."""
    fused = {each for path in fused_experts(model) for each in model.get_submodule(path).parameters()}
    return fused | {each for name, each in model.named_parameters() if re.search(r"(^|\.)experts\.", name)}


def is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Router")


def experts_per_token(config: Any) -> int:
    text = config.get_text_config()
    holders = (text, getattr(text, "ffn_config", None))
    values = (getattr(holder, name, None) for holder in holders for name in _CHOSEN_EXPERTS)
    return next((value for value in values if type(value) is int), 1)


def expert_count(model: nn.Module) -> int:
    """The routed experts of a layer, or 0 for a dense model."""
    counts = (getattr(module, "num_experts", None) for module in model.modules())
    return next((count for count in counts if type(count) is int), 0) if expert_parameters(model) else 0


def _called_experts(model: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """Each module of fused experts, after what its layer calls: itself, or an adapter around it."""
    paths = fused_experts(model)
    return [(model.get_submodule(path.replace(".base_layer", "")), model.get_submodule(path)) for path in paths]


def recompute_derived_experts(model: nn.Module) -> None:
    """Have experts that are quantised or adapted make their weights anew for the backward pass.

    Autograd would keep the dequantised or merged tensors of every layer, which are as large as the whole model.
    """
    for called, experts in _called_experts(model):
        if isinstance(called, ParamWrapper) or four_bit.formats_of(experts):
            called.forward = partial(_recomputed, called, experts)


# peft changes the experts' class for each call, which no compiled graph could follow.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _recomputed(called: nn.Module, experts: nn.Module, *arguments: Any, **options: Any) -> Any:
    def run(*arguments: Any) -> Any:
        with four_bit.dequantised(experts):
            return type(called).forward(called, *arguments, **options)

    if is_checkpointed() or not torch.is_grad_enabled():
        return run(*arguments)
    return checkpoint(run, *arguments, use_reentrant=False)


def release_gathered_experts(model: nn.Module) -> None:
    """Let ZeRO-3 free each layer's experts after its forward pass. Their products would save transposed views."""
    for called, _ in _called_experts(model):
        if "forward" not in vars(called):
            called.forward = partial(_saving_no_weights, called)


def _saving_no_weights(experts: nn.Module, *arguments: Any, **options: Any) -> Any:
    run: Callable[[], Any] = partial(type(experts).forward, experts, *arguments, **options)
    if is_checkpointed() or not torch.is_grad_enabled():
        return run()
    with saving_views_by_place(list(experts.parameters())):
        return run()


def give_every_expert_a_gradient(model: nn.Module) -> None:
    """Make experts that are modules of their own get a gradient in every pass, if only of zeros, in one order.

    ZeRO reduces gradients as they appear, so ranks whose tokens chose other experts would wait for each other. And
    whether Adam steps an idle expert would depend on where padding and an idle rank's tokens went.
    """
    for parent in model.modules():
        if isinstance(getattr(parent, "experts", None), nn.ModuleList | nn.ModuleDict):
            parent.register_forward_pre_hook(_tie_to_experts)


def _tie_to_experts(parent: Any, arguments: tuple[Any, ...]) -> Any:
    trained = [each for each in parent.experts.parameters() if each.requires_grad]
    return (_Tie.apply(arguments[0], *trained), *arguments[1:]) if trained and torch.is_grad_enabled() else None  # type: ignore[no-untyped-call]


class _Tie(torch.autograd.Function):
    """Passes a layer's input on. Its backward pass is the layer's last, and completes each parameter's gradient."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, *parameters: Tensor) -> Tensor:
        ctx.outlines = [(full_shape(each), each.dtype) for each in parameters]
        return states.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(gradient.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.outlines)
