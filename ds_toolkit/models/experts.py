"""Find the experts of a mixture-of-experts model, and adapt their forward pass to ZeRO, LoRA and 4-bit weights."""

import re
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ds_toolkit.compat.deepspeed.zero3 import full_shape, saving_views_by_place
from ds_toolkit.compat.transformers.recomputation import is_checkpointed
from ds_toolkit.models import four_bit

# The attribute in which a module of experts has its `ExpertShard`, if the experts are divided among ranks.
SHARD = "expert_shard"
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "top_k")


def fused_experts(model: nn.Module) -> dict[str, list[str]]:
    """Find the modules with fused experts, which stack the weights of all of a layer's experts in 3D tensors.

    The result maps each such module's path to the names of its 3D tensors.
    """
    found = {}
    for path, module in model.named_modules():
        if type(module).__name__.endswith("Experts"):
            plain = [slot for slot, weight in module.named_parameters(recurse=False) if len(full_shape(weight)) == 3]
            found[path] = [*plain, *four_bit.formats_of(module)]
    return {path: slots for path, slots in found.items() if slots}


def expert_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters of the routed experts, fused or not, including the parameters of any adapter on them."""
    fused = {weight for called, _ in called_experts(model) for weight in called.parameters()}
    return fused | {weight for name, weight in model.named_parameters() if re.search(r"(^|\.)experts\.", name)}


def is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Router")


def experts_per_token(config: Any) -> int:
    text = config.get_text_config()
    holders = (text, getattr(text, "ffn_config", None))
    values = (getattr(holder, name, None) for holder in holders for name in _TOP_K_NAMES)
    return next((value for value in values if type(value) is int), 1)


def expert_count(model: nn.Module) -> int:
    """Return the number of routed experts in a layer, or 0 for a dense model."""
    # Ask the experts first: peft's wrapper around a router has a `num_experts` of 1.
    fused = (experts for _, experts in called_experts(model) if hasattr(experts, "num_experts"))
    counts = chain(
        (experts.num_experts * expert_ranks(experts) for experts in fused),
        (getattr(module, "num_experts", None) for module in model.modules()),
    )
    return next((count for count in counts if type(count) is int), 0) if expert_parameters(model) else 0


def expert_ranks(model: nn.Module) -> int:
    """Return the number of ranks among which the model's experts are divided, which is 1 if it has all of them."""
    return next((getattr(module, SHARD).size for module in model.modules() if hasattr(module, SHARD)), 1)


def called_experts(model: nn.Module) -> list[tuple[Any, Any]]:
    """Return a pair of modules (outer, experts) for each layer whose experts are stacked in 3D tensors.

    The second module owns the 3D tensors. The first is the module that the layer calls: peft's wrapper if the experts
    have an adapter, and otherwise the second module again.
    """
    return [
        (model.get_submodule(path.replace(".base_layer", "")), model.get_submodule(path))
        for path in fused_experts(model)
    ]


def recompute_derived_experts(model: nn.Module) -> None:
    """Apply activation checkpointing to experts that are quantised or have a LoRA adapter.

    The backward pass then dequantises or merges the experts' weights again. Otherwise autograd would keep the
    dequantised or merged weights of every layer, which are as large as the whole model.
    """
    for called, experts in called_experts(model):
        if isinstance(called, ParamWrapper) or four_bit.formats_of(experts):
            called.forward = partial(_recomputed, called, experts)


# peft changes the experts' class on every call, which torch.compile cannot trace.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _recomputed(called: nn.Module, experts: nn.Module, *arguments: Any, **options: Any) -> Any:
    def run(*arguments: Any) -> Any:
        with four_bit.dequantised(experts):
            return type(called).forward(called, *arguments, **options)

    if is_checkpointed() or not torch.is_grad_enabled():
        return run(*arguments)
    return checkpoint(run, *arguments, use_reentrant=False)


def release_gathered_experts(model: nn.Module) -> None:
    """Let ZeRO-3 free each layer's gathered expert weights after the layer's forward pass.

    Otherwise the weights would stay in memory, because the experts' matrix products save transposed views of them for
    the backward pass.
    """
    for called, _ in called_experts(model):
        if "forward" not in vars(called):
            called.forward = partial(_saving_no_weights, called)


def _saving_no_weights(experts: nn.Module, *arguments: Any, **options: Any) -> Any:
    saves_weights = torch.is_grad_enabled() and not is_checkpointed()
    with saving_views_by_place(list(experts.parameters())) if saves_weights else nullcontext():
        return type(experts).forward(experts, *arguments, **options)


def give_every_expert_a_gradient(model: nn.Module) -> None:
    """Give every expert a gradient in every backward pass: zeros, if no token was routed to the expert.

    This function affects only experts that are separate modules. Their gradients then appear in the same order on every
    rank. ZeRO reduces gradients as they appear, so ranks whose tokens chose different experts would otherwise deadlock.

    The zeros also make Adam update every expert at every step. Without them, Adam would skip an unused expert, unless a
    padding token or a dummy token happened to be routed to that expert.
    """
    for parent in model.modules():
        if isinstance(getattr(parent, "experts", None), nn.ModuleList | nn.ModuleDict):
            parent.register_forward_pre_hook(_add_zero_gradients)


def _add_zero_gradients(parent: Any, arguments: tuple[Any, ...]) -> Any:
    trained = [weight for weight in parent.experts.parameters() if weight.requires_grad]
    if not (trained and torch.is_grad_enabled()):
        return None
    return _ZeroGradients.apply(arguments[0], *trained), *arguments[1:]  # type: ignore[no-untyped-call]


class _ZeroGradients(torch.autograd.Function):
    """An autograd function that returns a layer's input unchanged, and adds a zero gradient to the given parameters.

    The function is applied to the layer's input, so its backward pass runs after the rest of the layer's. Each
    parameter's gradient is therefore complete at that moment.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, *parameters: Tensor) -> Tensor:
        ctx.specs = [(full_shape(weight), weight.dtype) for weight in parameters]
        return states.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(gradient.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.specs)
