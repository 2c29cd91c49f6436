"""Find a hybrid model's mixers, and intercept the functions with which they look at earlier tokens.

A *mixer* is a layer that mixes tokens by a short convolution, often followed by a recurrence (a *scan*). transformers
has a registry for attention functions, but none for these. Instead, each model's source file has its own copy of a few
functions, which get the keyword arguments of the model's `forward`. This module replaces those copies.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from ds_toolkit.compat.patching import patch_for_good

CONVOLUTION = "causal_conv1d_forward"
# mamba_ssm's kernel for a whole mixer. A mixer that gets None from it calls the convolution and the scan instead.
FUSED_MIXER = "mamba2_split_conv1d_scan_combined"
# The keyword argument that marks a call as one on packed rows.
PACKED = "packed_rows"


def _source_file(layer: nn.Module) -> ModuleType:
    return sys.modules[type(layer).__module__]


def has_function(layer: nn.Module, name: str) -> bool:
    """Whether the source file of the layer's class defines a function of this name."""
    return hasattr(_source_file(layer), name)


def mixers_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the model's mixers by their paths: the layers that pass a convolution of theirs to `CONVOLUTION`."""
    return {
        path: layer
        for path, layer in model.named_modules()
        if any(isinstance(child, nn.Conv1d) for child in layer.children()) and has_function(layer, CONVOLUTION)
    }


def intercept(layer: nn.Module, replacements: Mapping[str, Callable[..., Any]]) -> None:
    """In the source file of the layer's class, send calls that have the argument `PACKED` to `replacements`.

    A replacement gets the original function, the value of `PACKED`, and then the call's other arguments. A name that
    the file does not define is skipped, because each architecture has only some of the functions.
    """
    file = _source_file(layer)
    for name, replacement in replacements.items():
        original = getattr(file, name, None)
        if original is not None and getattr(original, "func", None) is not _dispatch:
            patch_for_good(file, name, partial(_dispatch, original, replacement))


def _dispatch(original: Callable[..., Any], replacement: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    packed = options.pop(PACKED, None)
    return original(*arguments, **options) if packed is None else replacement(original, packed, *arguments, **options)


def is_kernel_loaded(module_name: str) -> bool:
    """Whether transformers calls the GPU kernel in this module instead of its own PyTorch implementation.

    transformers tries to import each kernel when it imports a model's source file, and uses those that it finds.
    """
    return module_name in sys.modules
