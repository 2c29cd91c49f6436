"""Build a model without weights, and run a forward pass through it at almost no cost, whatever its size."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from ds_toolkit.compat.deepspeed.zero3 import unsharded_construction
from ds_toolkit.compat.torch.private import FakeTensorMode, TorchDispatchMode, child_slots, parameter_slots
from ds_toolkit.compat.transformers.private import build_from_config

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


def meta_model(model_class: Any, config: Any, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    """Build a model whose parameters are on the meta device, with its weights tied.

    `model_class` is a model's class or an auto class.
    """
    with init_empty_weights(include_buffers=False), unsharded_construction():
        model = build_from_config(model_class, copy.deepcopy(config), dtype=dtype, **options)
    model.tie_weights()
    return model


def traceable_meta_model(model_class: Any, config: Any, **options: Any) -> Any:
    """Build a meta model that uses the eager implementations of attention and of experts.

    The eager implementations are needed because tracing replaces the weights with broadcast zeros, whose strides are 0.
    """
    return meta_model(model_class, config, attn_implementation="eager", experts_implementation="eager", **options)


def without_cache(model: Any) -> dict[str, bool]:
    """Return the argument that turns off the KV cache, or no argument if the model has no cache."""
    has_cache = model.can_generate() or "use_cache" in inspect.signature(type(model).forward).parameters
    return {"use_cache": False} if has_cache else {}


def has_second_stack(model: Any) -> bool:
    """Whether the model takes `decoder_input_ids`, as an encoder-decoder that generates text does.

    An encoder-decoder classifier does not count, because it derives its decoder's inputs from `input_ids`.
    """
    return bool(model.config.is_encoder_decoder and model.can_generate())


def fixed_source_length(model: Any) -> int | None:
    """Return the number of positions that a speech model's encoder always computes, or None for any other model."""
    return int(model.config.max_source_positions) if model.main_input_name == "input_features" else None


def stand_in_inputs(model: Any, source: int, target: int) -> dict[str, Any]:
    """Return dummy inputs for one row with these source and target lengths."""
    config = model.config.get_text_config()
    inputs = {"input_ids": torch.full((1, source), config.vocab_size // 3)}
    if positions := fixed_source_length(model):
        # Whisper's first layers halve the number of frames.
        inputs = {"input_features": torch.zeros(1, model.config.num_mel_bins, 2 * positions)}
        target = min(target, model.config.max_target_positions)
    if has_second_stack(model):
        inputs["decoder_input_ids"] = torch.full((1, target), config.vocab_size // 3)
    elif model.config.is_encoder_decoder:
        # An encoder-decoder classifier reads its result at the end token.
        inputs["input_ids"][0, -1] = config.eos_token_id
    return inputs | without_cache(model)


def separate_aliases(model: nn.Module) -> None:
    """Give each path its own module object, wherever one layer is registered under several paths of the model.

    The copies share the original layer's weights.
    """
    seen = set()
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module in seen and parameter_slots(module) and not child_slots(module):
            twin = copy.copy(module)
            vars(twin).update({name: value.copy() for name, value in vars(twin).items() if isinstance(value, dict)})
            model.set_submodule(path, twin)
        seen.add(module)


def fill_with_zeros(model: nn.Module) -> dict[Tensor, str]:
    """Make a meta model runnable, by replacing each parameter with a single zero that is broadcast to the same shape.

    Tied parameters become separate. The zeros are real tensors, unlike meta or fake tensors, so the forward pass may
    branch on values. Return a mapping from each new parameter to its name.
    """
    return _fill(model, lambda shape: torch.zeros(()).expand(shape))


def fill_with_fakes(model: nn.Module) -> dict[Tensor, str]:
    """Make a meta model runnable, by replacing its parameters with fake tensors, which have shapes but no data.

    In a forward pass, tensors that depend on no weight, such as an image's grid, stay real. Return a mapping from each
    new parameter to its name.
    """
    with FakeTensorMode(allow_non_fake_inputs=True):
        return _fill(model, torch.empty)


def _fill(model: nn.Module, make: Callable[[torch.Size], Tensor]) -> dict[Tensor, str]:
    separate_aliases(model.eval())
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        path, _, slot = name.rpartition(".")
        parameter_slots(model.get_submodule(path))[slot] = nn.Parameter(make(parameter.shape))
    return {parameter: name for name, parameter in model.named_parameters()}


class CountedProducts(TorchDispatchMode):
    """Counts the FLOPs of matrix products, and returns zeros for each product instead of computing it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.clamp_.default and 0 in args[0].stride():
            # Some models clip a weight in place, which a broadcast zero neither needs nor allows.
            return args[0]
        if func not in _PRODUCTS:
            return func(*args, **(kwargs or {}))
        left, right = args[-2:]
        self.flops += 2 * left.numel() * right.shape[-1]
        return left.new_zeros(*left.shape[:-1], right.shape[-1])
