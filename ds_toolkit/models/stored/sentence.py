"""Add sentence-transformers' pooling layer, and any layers after it, to an encoder.

This module also reads and writes that library's files. The layers are sentence-transformers' own classes. They are
attached to the transformers model as one more submodule, so that engines and checkpoints treat their weights like the
model's other weights.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ds_toolkit.errors import UserError, require_extra
from ds_toolkit.models.stored.files import find_file, read_model_json

HEAD = "sentence_head"
MODULES = "modules.json"
ENCODER_SETTINGS, MODEL_SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
_CLASSES, _CLASSIFIER = "softmax_head.json", "softmax_head.safetensors"
_LIBRARY = "sentence_transformers."
_LAYERS = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")
ENCODER_MODULE = {"idx": 0, "name": "0", "path": "", "type": f"{_LIBRARY}base.modules.transformer.Transformer"}
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
# With any of these settings, sentence-transformers would tokenise a text differently from this toolkit.
_UNSUPPORTED = ("processing_kwargs", "query_length", "document_length", "query_expansion")


def default_prompt(model_settings: Mapping[str, Any]) -> str:
    """Return the prompt that sentence-transformers puts before every text by default."""
    return str((model_settings.get("prompts") or {}).get(model_settings.get("default_prompt_name")) or "")


def write_settings(folder: Path, files: Mapping[str, Any]) -> None:
    for name, content in files.items():
        if content:
            (folder / name).write_text(json.dumps(content, indent=2) + "\n")


@dataclass(frozen=True)
class SentenceRecipe:
    """The settings of a sentence-transformers model, such as its pooling and its prompts, without any weights."""

    # The entries of modules.json after the encoder. A plain encoder has none, and gets a pooling layer of the mode
    # `pooling`.
    layers: list[dict[str, Any]] = field(default_factory=list)
    pooling: str = "mean"
    encoder_settings: dict[str, Any] = field(default_factory=dict)
    model_settings: dict[str, Any] = field(default_factory=dict)
    # The class labels of the softmax loss's classifier.
    classes: tuple[str, ...] = ()
    # Whether pooling includes the prompt's tokens.
    pools_prompts: bool = True
    # The commit of a hub model that these files are read from.
    revision: str | None = None

    @classmethod
    def stored_in(cls, name: str, revision: str | None = None) -> "SentenceRecipe | None":
        read = partial(read_model_json, name, revision=revision)
        modules = read(MODULES)
        if not modules or len(modules) < 2:
            return None
        poolings = [f"{layer['path']}/config.json" for layer in modules if layer["type"].endswith(".Pooling")]
        return cls(
            modules[1:],
            encoder_settings=read(ENCODER_SETTINGS) or {},
            model_settings=read(MODEL_SETTINGS) or {},
            classes=classes_in(name, revision),
            revision=revision,
            pools_prompts=all((read(file) or {}).get("include_prompt", True) for file in poolings),
        )

    @classmethod
    def of(cls, model: Any) -> "SentenceRecipe":
        """Return the settings of a loaded `SentenceTransformer`."""
        encoder, *layers = model
        settings = {"max_seq_length": model.max_seq_length, "do_lower_case": getattr(encoder, "do_lower_case", False)}
        return cls(
            encoder_settings=encoder.get_config_dict() | settings,
            model_settings={name: getattr(model, name) for name in ("prompts", "default_prompt_name", "truncate_dim")},
            pools_prompts=all(getattr(layer, "include_prompt", True) for layer in layers),
        )

    def give_prompts_to(self, model: Any) -> None:
        """Copy the prompts and the default prompt's name from these settings to a loaded `SentenceTransformer`."""
        model.prompts = dict(self.model_settings["prompts"])
        model.default_prompt_name = self.model_settings["default_prompt_name"]

    @cached_property
    def prompts(self) -> dict[str, str]:
        """The texts to put before an input, under the keys "query", "document" and "default".

        If the model has neither a query prompt nor a document prompt, its default prompt is used for both.
        """
        stored, default = self.model_settings.get("prompts") or {}, default_prompt(self.model_settings)
        query, document = stored.get("query") or "", next(filter(None, map(stored.get, _DOCUMENT_PROMPTS)), "")
        if not (query or document):
            query = document = default
        return {"query": query, "document": document, "default": default}

    def with_prompts(self, prefix: str | None) -> "SentenceRecipe":
        """Return a copy of these settings, with the prompts that training uses stored for `SentenceTransformer`.

        `encode_query` and `encode_document` then put the same text before an input as training did. If `prefix` is
        given, it replaces the model's prompts, for `encode` too.
        """
        stored, changes = self.model_settings.get("prompts") or {}, dict[str, Any]()
        if prefix is None:
            prompts = {role: self.prompts[role] for role in ("query", "document") if self.prompts[role]}
        else:
            prompts = dict.fromkeys(
                ["query", "document", *(name for name in _DOCUMENT_PROMPTS if name in stored)], prefix
            )
            changes["default_prompt_name"] = "query" if prefix else None
        if prompts:
            changes["prompts"] = stored | prompts
        return replace(self, model_settings=self.model_settings | changes)

    @property
    def message_format(self) -> str | None:
        """How sentence-transformers passes a text to the chat template: "flat" or "structured".

        None if the model uses no chat template.
        """
        message = (self.encoder_settings.get("modality_config") or {}).get("message")
        return str(message.get("format", "flat")) if message else None

    def check(self) -> None:
        """Refuse layers and encoder settings that this toolkit does not support."""
        for layer in self.layers:
            if not layer["type"].startswith(_LIBRARY) or layer["type"].rpartition(".")[2] not in _LAYERS:
                raise UserError(
                    f"The model has a layer of the kind {layer['type']}, and only {', '.join(_LAYERS)} can follow the "
                    "encoder here. Use another model."
                )
        if name := next(filter(self.encoder_settings.get, _UNSUPPORTED), None):
            raise UserError(
                f"The model sets {name}, so sentence-transformers would tokenise its texts differently from this run. "
                f"Remove that entry from its {ENCODER_SETTINGS}."
            )


def classes_in(name: str, revision: str | None = None) -> tuple[str, ...]:
    """Return the class labels of an embedding model that was trained to classify text pairs with the softmax loss.

    `name` is the model's folder or hub name. For any other model, the tuple is empty.
    """
    return tuple(read_model_json(name, _CLASSES, revision) or ())


class SentenceHead(nn.Module):
    """The layers of a sentence-transformers model that follow the encoder: pooling, normalisation and so on."""

    def __init__(self, recipe: SentenceRecipe, layers: Sequence[Any]) -> None:
        super().__init__()
        self.recipe, self.layers = recipe, nn.Sequential(*layers)
        is_weighted = any("weightedmean" in getattr(layer, "pooling_mode", ()) for layer in layers)
        if is_weighted and not recipe.pools_prompts and any(recipe.prompts.values()):
            raise UserError(
                "The model leaves its prompt out of a weighted mean, which is not supported here. Use another model."
            )
        sized = [layer for layer in layers if hasattr(layer, "get_embedding_dimension")]
        width = sized[-1].get_embedding_dimension()
        self.classifier = nn.Linear(3 * width, len(recipe.classes)) if recipe.classes else None

    @classmethod
    def load(cls, recipe: SentenceRecipe, config: Any, name: str | None) -> "SentenceHead":
        """Build the layers that follow the encoder, and load their weights from the folder or hub model `name`.

        Weights that `name` does not have are initialised at random.
        """
        require_extra("sentence_transformers", "embedding")
        from sentence_transformers.sentence_transformer.modules import Pooling
        from sentence_transformers.util import import_from_string

        layers: list[Any] = [Pooling(config.hidden_size, recipe.pooling)]
        if name and recipe.layers:
            kinds: list[Any] = [import_from_string(layer["type"]) for layer in recipe.layers]
            layers = [
                kind.load(name, subfolder=layer["path"], revision=recipe.revision)
                for kind, layer in zip(kinds, recipe.layers, strict=True)
            ]
        head = cls(recipe, layers)
        if name and head.classifier and classes_in(name, recipe.revision) == recipe.classes:
            head.classifier.load_state_dict(load_file(str(find_file(name, _CLASSIFIER, recipe.revision))))
        return head

    def forward(self, states: list[Tensor], masks: list[Tensor], order: Tensor, pairs: Tensor) -> dict[str, Tensor]:
        """Pool the encoder's hidden states into one embedding per text.

        The texts come in groups that were padded separately. For each group, `states` has the hidden states and `masks`
        marks the tokens to pool. The groups' embeddings are concatenated, and then indexed by `order`. The result's
        "embeddings" has the shape (texts, width).

        If this head classifies pairs of texts, the result also has "logits". The two texts of row i are then
        `embeddings[pairs[0, i]]` and `embeddings[pairs[1, i]]`.
        """
        pooled = [
            self.layers({"token_embeddings": column, "attention_mask": mask})["sentence_embedding"]
            for column, mask in zip(states, masks, strict=True)
        ]
        embeddings = torch.cat(pooled).index_select(0, order)
        if self.classifier is None:
            return {"embeddings": embeddings}
        first, second = (embeddings.index_select(0, indices) for indices in pairs)
        features = torch.cat([first, second, (first - second).abs()], dim=1)
        return {"embeddings": embeddings, "logits": self.classifier(features)}

    def describe(self, folder: Path) -> None:
        """Write the config files from which sentence-transformers rebuilds this head, but not its weights."""
        modules = [ENCODER_MODULE]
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
            ENCODER_SETTINGS: self.recipe.encoder_settings,
            MODEL_SETTINGS: self.recipe.model_settings,
            _CLASSES: self.recipe.classes,
        }
        write_settings(folder, files)


def attach(model: Any, head: SentenceHead) -> None:
    if isinstance(getattr(model, "pooler", None), nn.Module):
        # Freeze the pooler, because it gets no gradient and some engines would still apply weight decay to it.
        model.pooler.requires_grad_(False)
    model.add_module(HEAD, head)


def is_in_head(name: str) -> bool:
    return f".{HEAD}." in f".{name}"


def head_files(folder: Path, weights: Mapping[str, Tensor]) -> dict[Path, dict[str, Tensor]]:
    """Sort the weights of the layers that follow the encoder into the files where sentence-transformers expects them.

    The result maps each file's path to its tensors, which are keyed by their names in that file.
    """
    files: dict[Path, dict[str, Tensor]] = {}
    for name, tensor in weights.items():
        owner, _, rest = name.partition(f"{HEAD}.")[2].partition(".")
        path = folder / _CLASSIFIER
        if owner == "layers":
            index, _, rest = rest.partition(".")
            path = folder / read_model_json(str(folder), MODULES)[int(index) + 1]["path"] / "model.safetensors"
        files.setdefault(path, {})[rest] = tensor
    return files
