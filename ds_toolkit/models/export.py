"""Turning a run's folder into a plain model: a LoRA adapter is merged into its base."""

import shutil
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from ds_toolkit.errors import UserError
from ds_toolkit.models.build import DTYPES, build_model
from ds_toolkit.models.source import open_model
from ds_toolkit.settings import Settings


def export(name: str, output_dir: Path, precision: str | None, trust_remote_code: bool) -> None:
    if output_dir.exists() and (not output_dir.is_dir() or any(output_dir.iterdir())):
        raise UserError(f"{output_dir} exists and is not an empty folder. Choose another --output_dir.")
    settings = Settings(model_name_or_path=name, trust_remote_code=trust_remote_code)
    source = open_model(settings)
    dtype = DTYPES[precision] if precision else source.config.dtype or torch.float32
    auto_class = AutoModelForSeq2SeqLM if source.config.is_encoder_decoder else AutoModelForCausalLM
    # Merged in fp32 and rounded once.
    model: Any = build_model(source, auto_class, settings, engine_keeps_masters=False, notify=lambda _: None)
    if isinstance(model, PeftModel):
        model = model.merge_and_unload()

    partial = output_dir.resolve().with_name(f".{output_dir.resolve().name}.partial")
    try:
        model.to(dtype).save_pretrained(partial)
        if source.tokenizer is not None:
            source.tokenizer.save_pretrained(partial)
        partial.replace(output_dir)
    except OSError as error:
        raise UserError(f"Cannot write {output_dir}: {error.strerror}. Choose another --output_dir.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
