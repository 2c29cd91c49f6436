"""What turns an encoder into a sentence-transformers model, and the files in which that library keeps it.

The layers after the encoder are the library's own. They hang on the stock model as one more module, so that engines and
checkpoints treat their weights like any other.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ds_toolkit.errors import UserError, require_extra
from ds_toolkit.models.files import find_file, read_model_json

HEAD = "sentence_head"
MODULES = "modules.json"
_ENCODER_SETTINGS, _MODEL_SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
_CLASSES, _CLASSIFIER = "softmax_head.json", "softmax_head.safetensors"
_LIBRARY = "sentence_transformers."
_LAYERS = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")


@dataclass(frozen=True)
class SentenceRecipe:
    """What is known of the head before any weights load."""

    # The stored layers' entries in modules.json. A plain encoder has none, and gets `pooling`.
    layers: list[dict[str, Any]] = field(default_factory=list)
    pooling: str = "mean"
    encoder_settings: dict[str, Any] = field(default_factory=dict)
    model_settings: dict[str, Any] = field(default_factory=dict)
    # Of the softmax loss's classifier.
    classes: tuple[str, ...] = ()

    @classmethod
    def stored_in(cls, name: str) -> "SentenceRecipe | None":
        modules = read_model_json(name, MODULES)
        if not modules or len(modules) < 2:
            return None
        settings = (read_model_json(name, file) or {} for file in (_ENCODER_SETTINGS, _MODEL_SETTINGS))
        return cls(modules[1:], "mean", *settings, classes=tuple(read_model_json(name, _CLASSES) or ()))  # type: ignore[arg-type,misc]

    @property
    def prompt(self) -> str:
        """What the library puts before every text, unless told otherwise."""
        return str((self.model_settings.get("prompts") or {}).get(self.model_settings.get("default_prompt_name"), ""))

    def check(self) -> None:
        for layer in self.layers:
            if not layer["type"].startswith(_LIBRARY) or layer["type"].rpartition(".")[2] not in _LAYERS:
                raise UserError(
                    f"The model has a layer of the kind {layer['type']}, and only {', '.join(_LAYERS)} can follow the "
                    "encoder here. Use another model."
                )


class SentenceHead(nn.Module):
    """The pooling and later layers of a sentence-transformers model."""

    def __init__(self, recipe: SentenceRecipe, layers: Sequence[Any]) -> None:
        super().__init__()
        self.recipe, self.layers = recipe, nn.Sequential(*layers)
        if recipe.prompt and not all(getattr(layer, "include_prompt", True) for layer in layers):
            raise UserError("The model leaves its default prompt out of the pooling, which is not supported here.")
        sized = [layer for layer in layers if hasattr(layer, "get_embedding_dimension")]
        width = sized[-1].get_embedding_dimension()
        self.classifier = nn.Linear(3 * width, len(recipe.classes)) if recipe.classes else None

    @classmethod
    def load(cls, recipe: SentenceRecipe, config: Any, name: str | None) -> "SentenceHead":
        """Build the head with the weights that the model `name` stores. Others are drawn."""
        require_extra("sentence_transformers", "embedding")
        from sentence_transformers.sentence_transformer.modules import Pooling
        from sentence_transformers.util import import_from_string

        layers: list[Any] = [Pooling(config.hidden_size, recipe.pooling)]
        if name and recipe.layers:
            kinds: list[Any] = [import_from_string(layer["type"]) for layer in recipe.layers]
            layers = [kind.load(name, subfolder=each["path"]) for kind, each in zip(kinds, recipe.layers, strict=True)]
        head = cls(recipe, layers)
        if name and head.classifier and tuple(read_model_json(name, _CLASSES) or ()) == recipe.classes:
            head.classifier.load_state_dict(load_file(str(find_file(name, _CLASSIFIER))))
        return head

    def forward(self, states: list[Tensor], masks: list[Tensor]) -> dict[str, Tensor]:
        """Embed the encoder's output for each column of texts. Embeddings come by row, and then by column."""
        pooled = [
            self.layers({"token_embeddings": each, "attention_mask": mask})["sentence_embedding"]
            for each, mask in zip(states, masks, strict=True)
        ]
        rows = len(pooled[0])
        embeddings = torch.cat([each.view(rows, -1, each.shape[-1]) for each in pooled], dim=1)
        if self.classifier is None or embeddings.shape[1] != 2:
            return {"embeddings": embeddings}
        first, second = embeddings.unbind(1)
        features = torch.cat([first, second, (first - second).abs()], dim=1)
        return {"embeddings": embeddings, "logits": self.classifier(features)}

    def describe(self, folder: Path) -> None:
        """Write all of the head's files but its weights."""
        modules = [{"idx": 0, "name": "0", "path": "", "type": f"{_LIBRARY}base.modules.transformer.Transformer"}]
        layer: Any
        for index, layer in enumerate(self.layers, 1):
            kind = type(layer)
            path = f"{index}_{kind.__name__}"
            (folder / path).mkdir(exist_ok=True)
            layer.save_config(str(folder / path))
            modules.append(
                {"idx": index, "name": str(index), "path": path, "type": f"{kind.__module__}.{kind.__name__}"}
            )
        files = {
            MODULES: modules,
            _ENCODER_SETTINGS: self.recipe.encoder_settings,
            _MODEL_SETTINGS: self.recipe.model_settings,
            _CLASSES: self.recipe.classes,
        }
        for name, content in files.items():
            if content:
                (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def attach(model: Any, head: SentenceHead) -> None:
    if isinstance(getattr(model, "pooler", None), nn.Module):
        # No gradient reaches it, and some engines would decay it all the same.
        model.pooler.requires_grad_(False)
    model.add_module(HEAD, head)


def is_in_head(name: str) -> bool:
    return f".{HEAD}." in f".{name}"


def head_files(folder: Path, weights: Mapping[str, Tensor]) -> dict[Path, dict[str, Tensor]]:
    """Where the head's weights belong beside its description, and under which names."""
    files: dict[Path, dict[str, Tensor]] = {}
    for name, tensor in weights.items():
        owner, _, rest = name.partition(f"{HEAD}.")[2].partition(".")
        path = folder / _CLASSIFIER
        if owner == "layers":
            index, _, rest = rest.partition(".")
            path = folder / read_model_json(str(folder), MODULES)[int(index) + 1]["path"] / "model.safetensors"
        files.setdefault(path, {})[rest] = tensor
    return files
