"""Read and write the settings of sentence-transformers' `CrossEncoder`: its activation and its default prompt."""

from pathlib import Path
from typing import Any

from torch import nn

from ds_toolkit.models.heads import Head
from ds_toolkit.models.stored import sentence
from ds_toolkit.models.stored.files import read_model_json
from ds_toolkit.models.stored.inputs import KEY, StoredInputs, configure_tokenizer

IDENTITY = "torch.nn.modules.linear.Identity"
_KIND = "CrossEncoder"


def take_settings(name: str, revision: str | None, config: Any, tokenizer: Any) -> None:
    """If the model `name` is a `CrossEncoder`, copy its activation to `config` and its default prompt to `tokenizer`.

    The two settings then survive training, because the config and the tokenizer are saved with every checkpoint and
    export.
    """
    stored = read_model_json(name, sentence.MODEL_SETTINGS, revision) or {}
    if stored.get("model_type") != _KIND:
        return
    if stored.get("activation_fn"):
        set_activation(config, stored["activation_fn"])
    prompt = sentence.default_prompt(stored)
    if prompt and tokenizer is not None and KEY not in tokenizer.init_kwargs:
        configure_tokenizer(tokenizer, StoredInputs(source_prefix=prompt).entry(Head.CLASSIFIER))


def set_activation(config: Any, activation: str) -> None:
    """Record in the config which activation function `CrossEncoder` applies to the logits."""
    config.sentence_transformers = getattr(config, "sentence_transformers", {}) | {"activation_fn": activation}


def activation_of(config: Any) -> Any:
    """Return the function that `CrossEncoder` applies to a one-logit model's output. Its default is the sigmoid."""
    named = getattr(config, "sentence_transformers", {}).get("activation_fn")
    name = str(named or getattr(config, "sbert_ce_default_activation_function", None))
    return getattr(nn, name.rpartition(".")[2], nn.Sigmoid)() if name.startswith("torch.") else nn.Sigmoid()


def describe(folder: Path, config: Any, tokenizer: Any) -> None:
    """Write sentence-transformers' config files for a classifier that was trained with --source_prefix.

    The files make `CrossEncoder` put the same prefix before each input. Without a prefix, nothing is written.
    """
    if prefix := StoredInputs.of(tokenizer, config, Head.CLASSIFIER).source_prefix:
        files = {
            sentence.MODULES: [sentence.ENCODER_MODULE],
            sentence.ENCODER_SETTINGS: {"transformer_task": "sequence-classification"},
            sentence.MODEL_SETTINGS: {
                "model_type": _KIND,
                "prompts": {"query": prefix},
                "default_prompt_name": "query",
            },
        }
        sentence.write_settings(folder, files)
