"""Predict what any micro-batch allocates, by tracing two small batches through a few of the model's blocks.

Each batch runs one forward and backward pass on fake tensors. The second batch is larger: its number of rows, its
lengths and its number of positions with a loss are each multiplied by a different prime. The factor by which a tensor
grows between the two batches therefore shows which of those sizes the tensor is proportional to.
"""

import json
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from ds_toolkit.batching.batches import first_targets, with_terms
from ds_toolkit.batching.collate import DecoderCollator
from ds_toolkit.compat.deepspeed.ulysses import without_exchange
from ds_toolkit.compat.patching import patched
from ds_toolkit.compat.torch.grouped_mm import autocast_grouped_products
from ds_toolkit.compat.torch.private import FakeTensorMode, tree_map_only
from ds_toolkit.compat.transformers.mixers import mixers_of
from ds_toolkit.config.facts import Fact
from ds_toolkit.models.expert_shards import ExpertShard, divide_experts
from ds_toolkit.models.inspect.meta_model import has_second_stack
from ds_toolkit.models.inspect.noise import NoiseWatch, turn_off_noise
from ds_toolkit.models.load.build import base_model, build_meta_model
from ds_toolkit.models.load.lora import active_layer
from ds_toolkit.models.stored.files import read_model_json
from ds_toolkit.ops.attention.packing import disable_packing, enable_packing, packing_failure_reason
from ds_toolkit.ops.attention.recurrent import layout
from ds_toolkit.ops.attention.ulysses import SequenceShard, splitting_error
from ds_toolkit.ops.lean_lora import lean_layers, lean_lora
from ds_toolkit.ops.lookups import watch_lookups
from ds_toolkit.ops.loss import head_loss
from ds_toolkit.ops.loss.logit_transform import record_logit_transform
from ds_toolkit.ops.selective_checkpointing import checkpointing_selectively, selective_blocks
from ds_toolkit.ops.tiled_mlp import UntileableError, mlps_of, tiled_mlps
from ds_toolkit.planner.tracing.compiled import keeping_operands
from ds_toolkit.planner.tracing.kernels import gpu_kernels, repeated_scans
from ds_toolkit.planner.tracing.outline import Variant, Weight, block_paths, cut_down, weights_of
from ds_toolkit.planner.tracing.recorder import (
    ACTIVATIONS,
    FLOPS,
    GRADIENTS,
    LOSS,
    OPERATORS,
    Amount,
    Landmark,
    Recorder,
    Release,
)
from ds_toolkit.planner.tracing.shapes import LARGEST_OF, ROWS, SCANNED, VALUES, Shape, shape_of
from ds_toolkit.tasks.parts.fast_paths import NOT_PACKED, FastPaths
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.task import Task
from ds_toolkit.train.job import Job
from ds_toolkit.utils import hardware
from ds_toolkit.utils.cache_folder import cache_folder
from ds_toolkit.utils.files import package_checksum, write_atomically


class _UnlikePassesError(Exception):
    """The small and the large traced pass ran different operators, so their allocations cannot be compared."""


class _Pass(NamedTuple):
    rows: int
    source: int
    target: int
    chunks: tuple[int, int]


_PASSES = (_Pass(2, 16, 8, (4, 2)), _Pass(2 * 2, 16 * 3, 8 * 5, (4 * 7, 2 * 11)))
_AN_OPERATOR = Amount(OPERATORS, 1)


@dataclass(frozen=True)
class Span:
    """The allocations between two consecutive events of a traced pass, such as a block's start or a weight's use.

    `amounts` describes each allocation as a tuple (kind, term, factor), from which the allocation's size follows for
    any micro-batch. `kind` is a category such as `ACTIVATIONS`. `term` is an index into `Shape.terms`, and selects a
    product of the micro-batch's sizes, such as rows x length. The allocation's size is that product times `factor`.
    """

    event: str
    name: str
    amounts: list[tuple[int, int, float]]


@dataclass(frozen=True)
class Trace:
    """The result of tracing a model on fake tensors: its weights, and what a forward and backward pass allocates."""

    weights: list[Weight]
    # Maps every block of the whole model to the block that was traced in its place.
    blocks: dict[str, str]
    spans: list[Span]
    packs: bool
    # Whether the check at start-up is expected to allow shared prefixes, and whether the pass draws random numbers.
    can_share: bool
    is_noisy: bool
    vocabulary: int
    buffer_bytes: int
    modules: int
    # The tokens that the model's recurrent layers take at a time, or 0 if it has none.
    scan_chunk: int
    is_selective: bool
    is_compiled: bool


class Tracer:
    """Records what a forward and backward pass of a job's model allocates, by running the model on fake tensors.

    The recordings are cached on disk, beside the tokenised rows, because every run needs one before training starts.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.trace = cache(self._load_or_run)
        # Whether a pass has shown that the head's output is the logits. Later passes then record no logit transform.
        self._has_plain_head = False

    @cached_property
    def outline(self) -> Any:
        """The job's whole model, including any LoRA adapter, on the meta device."""
        return build_meta_model(self.job.source, self.job.settings)

    def _load_or_run(self, variant: Variant) -> Trace:
        path = cache_folder("traces") / f"{self._key(variant)}.json"
        try:
            stored = json.loads(path.read_text())
        except (OSError, ValueError):
            stored = asdict(self._run(variant))
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, json.dumps(stored))
        weights = [Weight(**entry) for entry in stored["weights"]]
        return Trace(**stored | {"weights": weights, "spans": [Span(**entry) for entry in stored["spans"]]})

    def _key(self, variant: Variant) -> str:
        job = self.job
        # The key has the configs of the adapter and the teacher, because the files in their folders may be replaced.
        facts = [
            {name: value for name, value in job.source.config.to_dict().items() if name != "_name_or_path"},
            (job.task.name, job.task.checksum),
            job.source.vocabulary,
            job.source.adapter and read_model_json(job.source.adapter, "adapter_config.json"),
            variant,
            job.settings.values_with(Fact.TRACE),
            job.task.second_model and job.task.second_model.source.config.to_dict(),
            job.source.sentence,
            job.source.quantisation,
            job.source.keeps_tower,
            job.source.processor and job.source.processor.to_dict(),
            hardware.versions(),
            package_checksum(),
        ]
        return xxhash.xxh3_128_hexdigest(json.dumps(facts, default=str).encode())

    def _run(self, variant: Variant) -> Trace:
        outline = self.outline
        if variant.expert_shards > 1:
            outline = build_meta_model(self.job.source, self.job.settings)
            divide_experts(outline, ExpertShard(variant.expert_shards))
        weights = weights_of(outline, self.job, variant)
        fakes = FakeTensorMode(allow_non_fake_inputs=True)
        model, blocks = cut_down(outline, weights, variant, fakes)
        base = base_model(model)
        if self.job.task.is_deterministic:
            turn_off_noise(model)
        if variant.is_cast or self.job.task.has_tokens:
            watch_lookups(model)
        if variant.autocasts:
            autocast_grouped_products()
        task, shards = self.job.task, variant.sequence_shards
        paths = FastPaths(logit_transform=[] if self._has_plain_head else None)
        loaded = LoadedModel(
            model,
            paths=paths.with_reason("packed_rows", None if _would_pack(self.job, base) else NOT_PACKED),
            sequence_shard=SequenceShard(shards) if shards > 1 else None,
        )
        mlps, watch = mlps_of(base) if variant.tiles_mlps else [], NoiseWatch()

        def passes() -> list[Span]:
            if loaded.sequence_shard and not loaded.paths.packs:
                raise splitting_error("they cannot be packed")
            scan_chunk = _scan_chunk(base, loaded.paths.packs)
            with _training_kernels(base, variant, mlps):
                small, large = (
                    _record(task, loaded, sizes, variant, fakes, watch, scan_chunk) for sizes in _passes(scan_chunk)
                )
            return _spans(small, large, scan_chunk)

        with warnings.catch_warnings(action="ignore"):
            try:
                spans = passes()
            except _UnlikePassesError:
                # Autograd copies a gradient if another reference to it exists, such as a profiler thread's. Try again.
                spans = passes()
            except UntileableError:
                mlps.clear()
                spans = passes()
            except Exception as error:
                if not packing_failure_reason(error):
                    raise
                loaded.paths = loaded.paths.with_reason("packed_rows", NOT_PACKED)
                disable_packing(base)
                spans = passes()
        self._has_plain_head = loaded.paths.logit_transform == []
        uses_sdpa = (self.job.settings.attn_implementation or "sdpa") == "sdpa"
        return Trace(
            weights,
            blocks,
            spans,
            packs=loaded.paths.packs,
            can_share=loaded.paths.packs and task.is_causal and uses_sdpa,
            is_noisy=watch.has_seen_noise,
            vocabulary=self.job.source.vocabulary,
            buffer_bytes=sum(buffer.nbytes for buffer in base_model(self.outline).buffers()),
            modules=len(list(self.outline.modules())),
            scan_chunk=_scan_chunk(base, loaded.paths.packs),
            is_selective=variant.is_selective,
            is_compiled=variant.is_compiled,
        )


@contextmanager
def _training_kernels(model: Any, variant: Variant, mlps: list[nn.Module]) -> Iterator[None]:
    """Apply the kernels that `Kernels` would apply in training. Compilation is only imitated."""
    is_replayed = (variant.is_selective or variant.is_compiled) and model.supports_gradient_checkpointing
    blocks = selective_blocks(model) if is_replayed else []
    with (
        lean_lora(lean_layers(model) if variant.tensor_shards == 1 else []),
        tiled_mlps(mlps),
        checkpointing_selectively(blocks),
        keeping_operands([] if variant.is_selective else blocks),
    ):
        yield


def _would_pack(job: Job, model: Any) -> bool:
    """Predict whether the start-up checks will let training pack several rows into one sequence with this model.

    If so, also turn on packed attention in `model`.
    """
    task, images = job.task, job.task.encoder.images
    if not task.can_pack or (images and images.type_names) or (job.settings.torch_compile and not task.is_causal):
        return False
    if task.packing_disabled_reason(model):
        return False
    # A convolution outside the mixers that the toolkit knows would run from one packed row into the next.
    known = {layer for mixer in mixers_of(model).values() for layer in mixer.modules()}
    layers = model.get_decoder().modules() if task.is_causal else ()
    return not any(isinstance(layer, nn.Conv1d) and layer not in known for layer in layers) and not enable_packing(
        model
    )


def _scan_chunk(model: nn.Module, packs: bool) -> int:
    """Return how many tokens the model's recurrent layers process at a time, or 0 if it has none."""
    mixer = next((module for module in model.modules() if hasattr(module, "A_log")), None)
    if mixer is None:
        return 0
    # Mamba-1 goes token by token. The gated delta rule has no setting, and its chunks are as long as those of a pack.
    chunk = 1 if hasattr(mixer, "x_proj") else getattr(mixer, "chunk_size", layout.CHUNK)
    return min(chunk, layout.CHUNK) if packs else chunk


def _passes(scan_chunk: int) -> tuple[_Pass, _Pass]:
    """Return the sizes of the small and the large batch that are traced.

    A recurrent layer loops over a row in chunks of `scan_chunk` tokens. For such a model, the rows of both batches get
    the same number of chunks, so that both batches run the same operators.
    """
    small, large = _PASSES
    if not scan_chunk:
        return small, large
    length = max(2 * scan_chunk, large.source + -large.source % scan_chunk)
    lengths = (length - scan_chunk * 3 // 4, length - 1) if scan_chunk > 2 else (length, length)
    return small._replace(source=lengths[0]), large._replace(source=lengths[1])


def _record(
    task: Task,
    loaded: LoadedModel,
    sizes: _Pass,
    variant: Variant,
    fakes: FakeTensorMode,
    watch: NoiseWatch,
    scan_chunk: int,
) -> tuple[list[Any], Any]:
    """Run one forward and backward pass on a made-up batch of the given sizes, and record the allocations.

    Return the list of recorded entries, and the array that `Shape.terms` gives for the batch.
    """
    model, base = loaded.module.train(), base_model(loaded.module)
    # Both passes need the same number of packed rows, because attention may run once for each row.
    count = _PASSES[0].rows if loaded.paths.packs else sizes.rows
    # A scan's tensors would then be equally large in both passes, so the large pass scans each row twice.
    scans = sizes.rows // count
    target, items = sizes.target if has_second_stack(base) else 0, sum(sizes.chunks)
    image = task.encoder.images.dummy_row(variant.image_size) if task.encoder.images and variant.image_size else None
    # Lengthen the rows so that they hold the image, or so that this rank's part of them has the intended length.
    stretch = 1 + image["source_size"] // _PASSES[0].source if image else variant.sequence_shards
    sizes = sizes._replace(source=sizes.source * stretch)
    batch = task.collator([task.encoder.traced_row(sizes.source, target)] * count, loaded.batch_format)
    batch, head = with_terms(batch, task.objective.traced_terms(batch)), None
    if image:
        batch["inputs"]["input_ids"][0, : image["source_size"]] = torch.tensor(image["input_ids"])
        DecoderCollator(task.encoder).add_images(batch, [image["images"]])
    pixels = max((array.shape for array in batch["pixels"].arrays.values()), key=math.prod) if image else ()
    if task.generates:
        batch, head = first_targets(batch, items), base.get_output_embeddings()
    with ExitStack() as context:
        if loaded.sequence_shard:
            context.enter_context(without_exchange(variant.sequence_shards))
        context.enter_context(repeated_scans(scans))
        if not image:
            context.enter_context(fakes)
            batch = tree_map_only(Tensor, fakes.from_tensor, batch)
        if variant.generation:
            context.enter_context(gpu_kernels(variant.generation))
        if head is not None and type(layer := active_layer(head)) is nn.Linear:
            context.enter_context(patched(head_loss, "CHUNK_ELEMENTS", {"cpu": sizes.chunks[0] * layer.out_features}))
            if loaded.paths.logit_transform is None:
                with torch.no_grad(), _autocast(variant), Recorder(base, [], None, pixels):
                    loaded.paths = replace(
                        loaded.paths, logit_transform=record_logit_transform(model, head, loaded.inputs(batch))
                    )

        def forward() -> Tensor:
            with _autocast(variant):
                return task.objective.loss(loaded, model, batch, training=True).total

        with watch:
            entries = Recorder(base, block_paths(base), head, pixels).record(forward)
    shape: Shape = shape_of([(sizes.source, target)] * count, items, loaded.paths.packs)
    shape = shape._replace(values=image["images"][0]["values"] if image else 0, own_lengths=shape.own_lengths * scans)
    return entries, shape.terms(sizes.chunks[0], scan_chunk)


def _autocast(variant: Variant) -> torch.autocast:
    # A compiled block casts its weights itself, so autocast's cache holds no second copy of them.
    return torch.autocast("cpu", torch.bfloat16, enabled=variant.autocasts, cache_enabled=not variant.is_compiled)


def _held_once(entries: list[Any]) -> set[int]:
    """Return the indices of the recorded allocations that exist once per micro-batch, instead of once per packed row.

    The traced batch has two packed rows, so a tensor that is saved for each row is recorded twice. An allocation that
    is recorded only once, such as a bias that all rows share, is therefore in the result. Short-lived scratch tensors
    are in the result too.
    """
    once: set[int] = set()
    # Look for duplicates only between two consecutive landmarks. A scratch tensor is freed before the next landmark.
    for _, span in groupby(enumerate(entries), lambda pair: isinstance(pair[1], Landmark)):
        unpaired, within = dict[Amount, int](), dict(span)
        scratch = {entry.entry for entry in within.values() if isinstance(entry, Release)} & within.keys()
        for index, entry in within.items():
            if isinstance(entry, Amount) and index not in scratch and unpaired.pop(entry, None) is None:
                unpaired[entry] = index
        once |= {*scratch, *unpaired.values()}
    return once


def _spans(small: tuple[list[Any], Any], large: tuple[list[Any], Any], scan_chunk: int) -> list[Span]:
    known = np.flatnonzero(small[1][: min(LARGEST_OF.values())])
    if scan_chunk:
        # Both passes have the same number of chunks per row. So a tensor that seems to grow with the number of rows
        # really grows with the tokens in those chunks.
        known = np.where(known == ROWS, SCANNED, known)
    once = _held_once(large[0])
    growths = np.log(large[1][known] / small[1][known])
    # Pair each entry of the large pass with its counterpart in the small pass. Releases and operator counts are left
    # out, because they vary with what else holds a reference to a tensor.
    earlier = iter([entry for entry in small[0] if not isinstance(entry, Release) and entry != _AN_OPERATOR])
    spans: list[Span] = []
    amounts: dict[int, tuple[int, int, float]] = {}
    for index, entry in enumerate(large[0]):
        if isinstance(entry, Release):
            if made := amounts.get(entry.entry):
                spans[-1].amounts.append((*made[:2], -made[2]))
            continue
        counterpart: Any = entry if entry == _AN_OPERATOR else next(earlier, None)
        if type(counterpart) is not type(entry) or counterpart[0] != entry[0]:
            raise _UnlikePassesError("it runs other operators on longer rows")
        if isinstance(entry, Landmark):
            spans.append(Span(entry.event, entry.name, []))
        elif counterpart.size and entry.size:
            term, kind = int(known[np.abs(growths - np.log(entry.size / counterpart.size)).argmin()]), entry.kind
            # Both passes have the same image, so an allocation of constant size is taken to grow with the image data.
            if term == 0 and large[1][VALUES] and kind not in (LOSS, OPERATORS) and not entry.is_of_weight:
                term = VALUES
            if kind in (LOSS, GRADIENTS):
                # Here, an allocation that does not grow with the rows is a weight's gradient.
                kind = GRADIENTS if term == 0 else ACTIVATIONS if kind == GRADIENTS else LOSS
            if index in once and kind != FLOPS and term in LARGEST_OF and large[1][LARGEST_OF[term]]:
                term = LARGEST_OF[term]
            amounts[index] = (kind, term, entry.size / float(large[1][term]))
            spans[-1].amounts.append(amounts[index])
    return spans
