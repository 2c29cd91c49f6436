"""Find the parts of a vision-language model: the vision tower, the projector and the language model."""

import re
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ds_toolkit.compat.deepspeed.zero3 import full_shape
from ds_toolkit.config.groups import ImageSettings
from ds_toolkit.errors import UserError
from ds_toolkit.models.inspect.anatomy import TRACE_FAILURES
from ds_toolkit.models.inspect.meta_model import fill_with_fakes

# The names of a projector that is part of the vision tower, as it is in some models.
_PROJECTOR = re.compile("merger|projector|connector")


def vision_parts(model: Any) -> tuple[list[str], list[str]]:
    """Return (tower paths, projector paths): the paths of the submodules and parameters of these two parts.

    The projector is taken to be everything outside the vision tower and the language model. Some models keep the
    projector inside the tower, so a child of the tower also counts as the projector if its name contains "merger",
    "projector" or "connector".
    """
    paths = {module: path for path, module in model.named_modules()}
    # transformers returns the model itself for a part that it does not find.
    tower, decoder = paths[model.get_encoder(modality="image")], paths[model.get_decoder()]
    if not decoder:
        raise UserError(f"{type(model).__name__} has no language model apart from its vision. Use another model.")
    known = {tower, decoder, paths.get(model.get_output_embeddings(), "")} - {""}
    holders = {path.rsplit(".", depth)[0] for path in known for depth in range(1, path.count(".") + 1)} | {""}

    def members(path: str) -> list[str]:
        parent = model.get_submodule(path)
        names = (*dict(parent.named_parameters(recurse=False)), *dict(parent.named_children()))
        return [f"{path}.{name}".lstrip(".") for name in names]

    others = sorted({member for path in holders for member in members(path)} - known - holders)
    in_tower = members(tower) if tower else []
    mergers = [path for path in in_tower if _PROJECTOR.search(path.rpartition(".")[2])]
    return [path for path in in_tower if path not in mergers], [*mergers, *others]


def frozen_parts(model: Any, settings: ImageSettings) -> str | None:
    """Return a regular expression for the module paths that --freeze_vision_tower and --freeze_projector freeze.

    Return None if these flags freeze nothing.
    """
    if not (settings.freeze_vision_tower or settings.freeze_projector):
        return None
    tower, projector = vision_parts(model)
    return _pattern((tower if settings.freeze_vision_tower else []) + (projector if settings.freeze_projector else []))


def _pattern(paths: list[str]) -> str | None:
    return rf"({'|'.join(map(re.escape, paths))})(\..*)?" if paths else None


def parameters_in(model: nn.Module, pattern: str | None) -> list[nn.Parameter]:
    return [weight for name, weight in model.named_parameters() if pattern and re.fullmatch(pattern, name)]


def vision_parameters(model: Any) -> list[nn.Parameter]:
    """Return the parameters of the vision tower and of the projector, which a batch without images does not use."""
    tower, projector = vision_parts(model)
    return parameters_in(model, _pattern(tower + projector))


def tower_calls(meta_model: Any, inputs: dict[str, Any]) -> int:
    """Count how often one forward pass of a meta model calls the vision tower.

    The pass may fail part-way, because the model has no real weights. The calls up to that point are counted.
    """
    calls: list[None] = []
    fill_with_fakes(meta_model)
    meta_model.get_encoder(modality="image").register_forward_pre_hook(lambda *_: calls.append(None))
    with suppress(*TRACE_FAILURES), torch.no_grad():
        meta_model(**inputs)
    return len(calls)


def tokens_per_value(model: Any, settings: ImageSettings) -> float:
    """Return the vision tower's compute for one pixel value, divided by the language model's compute for one token.

    This ratio is an estimate. It assumes that each part's compute is proportional to the size of its weight matrices.
    """

    def products(part: nn.Module) -> list[torch.Size]:
        layers = (layer for layer in part.modules() if not isinstance(layer, nn.Embedding))
        shapes = (full_shape(weight) for layer in layers for weight in layer.parameters(recurse=False))
        return [shape for shape in shapes if len(shape) > 1]

    if not vision_parts(model)[0]:
        return 0.0
    tower, language = products(model.get_encoder(modality="image")), products(model.get_decoder())
    # The tower's first layer takes one patch. A frozen tower skips the backward pass, which is two thirds of the work.
    patch = next((shape for shape in tower if len(shape) > 3), tower[0])[1:].numel()
    share = 1 / 3 if settings.freeze_vision_tower else 1
    return share * sum(map(torch.Size.numel, tower)) / sum(map(torch.Size.numel, language)) / patch
