"""Turn what the user gave to `Model`, a model object or a model's name, into a `ModelBundle`."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel

from ds_toolkit.api.bundle import ModelBundle
from ds_toolkit.config.groups import ModelSettings
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.records import Source
from ds_toolkit.errors import UserError, require_extra
from ds_toolkit.models.heads import Head
from ds_toolkit.models.load.build import base_model, build_model
from ds_toolkit.models.source import ModelSource, loading, may_hold_tokenizer
from ds_toolkit.models.stored.sentence import SentenceRecipe
from ds_toolkit.tasks.choose import choose_task
from ds_toolkit.utils import hardware


def bundle_of_object(model: Any, tokenizer: Any) -> ModelBundle:
    if type(model).__name__ == "SentenceTransformer":
        encoder, *layers = model
        return ModelBundle(
            encoder.model, tokenizer or model.tokenizer, nn.Sequential(*layers), SentenceRecipe.of(model)
        )
    base = base_model(model)
    if not isinstance(base, PreTrainedModel):
        raise UserError(f"A {type(model).__name__} is not a Hugging Face model, so it needs a `loss` and `targets`.")
    if tokenizer is None and base.name_or_path and may_hold_tokenizer(base.name_or_path):
        with loading("tokenizer", base.name_or_path):
            tokenizer = AutoTokenizer.from_pretrained(base.name_or_path)
    return ModelBundle(model, tokenizer)


def load_named(source: ModelSource, settings: Settings, splits: dict[str, Source]) -> tuple[nn.Module, ModelBundle]:
    """Load a model as `ds-toolkit train` would for these rows, which decide its task and its head.

    Return the model as the user sees it, and its bundle.
    """
    device = hardware.CPU if settings.use_cpu else next(iter(hardware.visible_gpus()), hardware.CPU)
    settings = replace(settings.with_precision(hardware.has_fast_bf16(device)), do_train=True)
    task = choose_task(source, settings, splits.get("train"), splits)
    if task.head.has_labels and source.head is not task.head and "train" not in splits:
        raise UserError(f"{settings.model_name} has no trained classifier head. Call `fit` first.")
    if task.head is Head.NONE:
        _require_plain_embedding_model(source, settings)
        require_extra("sentence_transformers", "embedding")
        from sentence_transformers import SentenceTransformer

        model: Any = SentenceTransformer(
            settings.model_name, device="cpu", trust_remote_code=settings.trust_remote_code
        )
        return model, bundle_of_object(model, source.tokenizer)
    # Loading seeds the random generators, which belong to the user's program.
    with torch.random.fork_rng():
        model = build_model(task.source, task.settings, engine_keeps_masters=False, device=device)
    return model, ModelBundle(model, task.source.tokenizer, source=replace(task.source, replaces_head=False))


def _require_plain_embedding_model(source: ModelSource, settings: Settings) -> None:
    """sentence-transformers loads an embedding model, and knows none of the flags that change how a model is built."""
    if source.adapter or source.quantisation:
        raise UserError("`Model` loads no embedding model with an adapter or in 4 bits. Use `ds-toolkit train`.")
    building = {flag for flag in settings.given if hasattr(ModelSettings, flag)}
    if idle := building - {"model_name_or_path", "trust_remote_code"}:
        raise UserError(
            f"`Model` cannot apply `{min(idle)}` to an embedding model that is given by name. Prepare a "
            "SentenceTransformer yourself and give that, or use `ds-toolkit train`."
        )
