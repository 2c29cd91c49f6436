"""Write a model in the format that `from_pretrained` loads, with one layer in memory at a time."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from ds_toolkit.checkpoints.model import adapter_files, read_back
from ds_toolkit.checkpoints.output_folder import ADAPTER_CONFIG, CONFIG, PROCESSOR_FILES
from ds_toolkit.checkpoints.store import WEIGHT, Checkpoint
from ds_toolkit.checkpoints.tensor_files import TensorSpec, as_safetensors, sync, write_file, write_tensor_dict
from ds_toolkit.compat.patching import patched
from ds_toolkit.models.heads import is_classifier
from ds_toolkit.models.inspect.fp32_tensors import kept_in_fp32
from ds_toolkit.models.load.build import DTYPES, base_model, is_adapter
from ds_toolkit.models.source import ModelSource
from ds_toolkit.models.stored import cross_encoder, sentence
from ds_toolkit.models.stored.files import find_file
from ds_toolkit.tokenize.prompt_format import save_as_served
from ds_toolkit.utils.urls import copy_file

_INDEX = "model.safetensors.index.json"
_FILE_BYTES = 5 * 10**9


def write_model_metadata(folder: Path, model: Any, source: ModelSource) -> None:
    """Write all of a model's files except its weights: the configs, the tokenizer and the processor."""
    base = base_model(model)
    if not isinstance(base, PreTrainedModel):
        return
    # Put a default generation config in place while saving, because transformers refuses to save one that has, say, a
    # temperature without sampling, although it loads such a config.
    with ExitStack() as undo:
        if base.can_generate():
            undo.enter_context(patched(base, "generation_config", GenerationConfig()))
        if source.outputs_router_logits:
            undo.enter_context(patched(base.config.get_text_config(), "output_router_logits", True))
        base.save_pretrained(folder, state_dict={})
    write_generation_config(folder, base)
    (folder / "model.safetensors").unlink(missing_ok=True)
    if head := getattr(base, sentence.HEAD, None):
        head.describe(folder)
    if is_classifier(base.config):
        cross_encoder.describe(folder, base.config, source.tokenizer)
    if is_adapter(model):
        model.active_peft_config.save_pretrained(folder)
        if source.quantisation:
            source.quantisation.record_in(folder)
    if source.tokenizer is not None:
        save_as_served(source.tokenizer, folder)
    # Copy a vision model's processor files even if it was trained on text alone, since it still accepts images.
    if source.weights and hasattr(base.config, "vision_config"):
        for name in PROCESSOR_FILES:
            found = (find_file(location, name) for location in (source.adapter, source.weights) if location)
            if path := next(filter(None, found), None):
                shutil.copyfile(path, folder / name)
    if source.speech:
        source.speech.extractor.save_pretrained(folder)
    if source.processor:
        _write_processor(folder, source.processor)


def _write_processor(folder: Path, processor: Any) -> None:
    """Write the processor's config, including the options that this run set on the processor.

    The config is merged into any processor config that is already in the folder. Otherwise the entries of the video
    processor would be lost, because the run never loads the video processor.
    """
    path = folder / "processor_config.json"
    options = {name: value for name, value in json.loads(processor.to_json_string()).items() if value is not None}
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | options, indent=2) + "\n")
    processor.image_processor.save_pretrained(folder)


def write_generation_config(folder: Path, base: Any) -> None:
    if base.can_generate():
        base.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])


def saved_dtypes(model: Any, tensors: Mapping[str, Tensor | TensorSpec], dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return the dtype in which each of a model's tensors is saved, by name.

    A floating-point tensor is saved in `dtype`, or in fp32 if the architecture requires fp32 for it. Any other tensor
    keeps its dtype.
    """
    fp32_names = kept_in_fp32(model, dtype)
    floating = [name for name, tensor in tensors.items() if tensor.dtype.is_floating_point]
    cast = {name: torch.float32 if name in fp32_names else dtype for name in floating}
    return {name: cast.get(name, tensor.dtype) for name, tensor in tensors.items()}


def write_config_dtype(path: Path, dtype: torch.dtype) -> None:
    """Set the dtype in a config.json, including the sub-configs of a composite model."""
    name, config = str(dtype).removeprefix("torch."), json.loads(path.read_text())

    def set_dtype(part: dict[str, Any]) -> None:
        if "dtype" in part:
            part["dtype"] = name
        for inner in part.values():
            if isinstance(inner, dict) and "model_type" in inner:
                set_dtype(inner)

    set_dtype(config)
    path.write_text(json.dumps(config | {"dtype": name}, indent=2) + "\n")


def write_weights(
    folder: Path,
    model: Any,
    specs: Mapping[str, TensorSpec],
    read: Callable[[str], Tensor],
    dtype: torch.dtype,
    tied: Mapping[str, str],
) -> None:
    """Write the weights into a folder that already has the model's config, and read them back to check them.

    `specs` gives each weight's name, shape and dtype, and `read(name)` is called once to get its values. `tied` maps
    the other names of a tied weight to its name in `specs`. Weights are written in `dtype`, except those that the
    architecture keeps in fp32. No values are taken from `model`, so it may be on the meta device.
    """
    write_config_dtype(folder / CONFIG, dtype)
    dtypes, expected = saved_dtypes(model, specs, dtype), dict[str, read_back.Digest]()

    def read_and_digest(name: str) -> Tensor:
        tensor = read(name)
        expected[name] = read_back.Digest.of(tensor, dtypes[name])
        return tensor

    _write_head(folder, specs, read_and_digest, dtype)
    _write_body(folder, model, specs, read_and_digest, dtypes)
    if unwritten := specs.keys() - expected.keys():
        raise read_back.WrongWeightsError(f"{min(unwritten)} is missing from the files")
    read_back.require_model(folder, model, expected | {alias: expected[name] for alias, name in tied.items()})


def _write_body(
    folder: Path,
    model: Any,
    specs: Mapping[str, TensorSpec],
    read: Callable[[str], Tensor],
    dtypes: Mapping[str, torch.dtype],
) -> None:
    """Write the model's weights in safetensors files of about 5 GB, with an index if there are several files.

    The layers that sentence-transformers adds after the encoder are left out, because `_write_head` writes them.
    """
    # An architecture may store the weights of sibling layers fused or split, so siblings are converted together.
    sibling_groups: dict[str, list[str]] = {}
    for name in filterfalse(sentence.is_in_head, specs):
        sibling_groups.setdefault(".".join(name.split(".")[:-2]), []).append(name)
    files: list[tuple[list[list[str]], dict[str, TensorSpec]]] = []
    for names in sibling_groups.values():
        on_meta = {name: torch.empty(specs[name].shape, dtype=dtypes[name], device="meta") for name in names}
        stored = {name: TensorSpec.of(tensor) for name, tensor in revert_weight_conversion(model, on_meta).items()}
        if not files or sum(spec.nbytes for spec in (*files[-1][1].values(), *stored.values())) > _FILE_BYTES:
            files.append(([], {}))
        files[-1][0].append(names)
        files[-1][1].update(stored)

    def tensors(members: list[list[str]]) -> Iterator[Tensor]:
        for names in members:
            yield from revert_weight_conversion(model, {name: read(name) for name in names}).values()

    weight_map: dict[str, str] = {}
    for number, (members, stored) in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        write_file(folder / name, as_safetensors(stored, tensors(members)))
        weight_map |= dict.fromkeys(stored, name)
    if len(files) > 1:
        size = sum(spec.nbytes for _, stored in files for spec in stored.values())
        (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2))


def _write_head(folder: Path, names: Iterable[str], read: Callable[[str], Tensor], dtype: torch.dtype) -> None:
    """Write the weights of any layers that sentence-transformers adds after the encoder, each layer to its own file."""
    weights = {name: read(name).to(dtype) for name in filter(sentence.is_in_head, names)}
    for path, tensors in sentence.head_files(folder, weights).items():
        write_tensor_dict(path, tensors)


def unpack(checkpoint: Checkpoint, model: Any, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Write a checkpoint's model or adapter into an empty folder. `model` may be a meta model.

    A full model is written in `dtype`, which defaults to the checkpoint's training precision. An adapter is written in
    fp32. Raises `WrongWeightsError` if the written files do not read back as the checkpoint's weights.
    """
    dtype = dtype or DTYPES[checkpoint.state["written_by"]["precision"]]
    for name in checkpoint.description:
        copy_file(checkpoint.path / str(name), folder / name)
    if not is_adapter(model):
        specs = {name: kinds[WEIGHT] for name, kinds in checkpoint.tensor_specs.items()}
        write_weights(folder, model, specs, checkpoint.read, dtype, checkpoint.state["tied"])
        return
    weights = adapter_files.weights_of(checkpoint, model)
    _write_head(folder, weights, weights.__getitem__, torch.float32)
    adapter_files.write_adapter(folder, model, weights)
    expected = {
        name: read_back.Digest.of(tensor, torch.float32 if sentence.is_in_head(name) else None)
        for name, tensor in weights.items()
    }
    read_back.require_adapter(folder, adapter_files.files_of(folder, model), model, expected)
    if is_classifier(model.config):
        write_config_dtype(folder / CONFIG, dtype)
    else:
        # An adapter uses its base model's config. Only a classifier needs a separate config, for its labels.
        (folder / CONFIG).unlink()


def move_staged_model(staged: Path, folder: Path) -> None:
    """Move a model's files from the temporary folder `staged` into `folder`, replacing any earlier model there.

    The earlier config is deleted first, and the new config is moved last. A folder without a config does not load, so
    an interrupted move never leaves a loadable mix of two models.
    """
    paths = sorted(staged.iterdir(), key=lambda path: (path.name == ADAPTER_CONFIG, path.name == CONFIG))
    sync(*staged.rglob("*"))
    for pattern in (paths[-1].name, _INDEX, "model.safetensors", "model-*-of-*.safetensors"):
        for earlier in folder.glob(pattern):
            earlier.unlink()
    for path in paths:
        if path.is_dir():
            shutil.rmtree(folder / path.name, ignore_errors=True)
        if path is paths[-1]:
            sync(folder)
        path.replace(folder / path.name)
    sync(folder)
