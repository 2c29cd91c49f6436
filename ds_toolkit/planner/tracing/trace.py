"""Trace two small training passes through a few blocks, to predict the allocations of any micro-batch.

In the second pass, each size of the batch is multiplied by a different prime. The ratio of a tensor's sizes in the two
passes then tells which product of rows, lengths and supervised positions the tensor grows with.
"""

import json
import math
import warnings
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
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
from ds_toolkit.config.facts import Fact
from ds_toolkit.models.inspect.meta_model import has_second_stack
from ds_toolkit.models.inspect.noise import NoiseWatch, turn_off_noise
from ds_toolkit.models.load.build import base_model, build_meta_model
from ds_toolkit.models.load.lora import active_layer
from ds_toolkit.models.stored.files import read_model_json
from ds_toolkit.ops.attention.packing import disable_packing, enable_packing, packing_failure_reason
from ds_toolkit.ops.attention.ulysses import SequenceShard, splitting_error
from ds_toolkit.ops.lookups import sum_table_gradients_in_fp32
from ds_toolkit.ops.loss import head_loss
from ds_toolkit.ops.loss.logit_transform import record_logit_transform
from ds_toolkit.ops.tiled_mlp import UntileableError, mlps_of, tiled_mlps
from ds_toolkit.planner.tracing.kernels import gpu_kernels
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
    pass


class _Pass(NamedTuple):
    rows: int
    source: int
    target: int
    chunks: tuple[int, int]


_PASSES = (_Pass(2, 16, 8, (4, 2)), _Pass(2 * 2, 16 * 3, 8 * 5, (4 * 7, 2 * 11)))
# The chunk length of the gated delta rule, which no config states.
_USUAL_SCAN_CHUNK = 64
_AN_OPERATOR = Amount(OPERATORS, 1)


@dataclass(frozen=True)
class Span:
    """The allocations between two consecutive events of a pass, such as the start of a block or the use of a weight.

    Each entry of `amounts` has the allocation's kind, the index in `Shape.terms` of the size that it is proportional
    to, and the factor of that proportion.
    """

    event: str
    name: str
    amounts: list[tuple[int, int, float]]


@dataclass(frozen=True)
class Trace:
    """A model's weights, and what a pass through it allocates."""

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


class Tracer:
    """Records what a pass through a job's model allocates, by running it on fake tensors.

    Traces are cached on disk, beside the tokenised rows, because every run needs one before it starts.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self._traces: dict[Variant, Trace] = {}
        # Whether a pass has shown that the head's output is the logits. Later passes then record no logit transform.
        self._has_plain_head = False

    @cached_property
    def outline(self) -> Any:
        """The whole model, with its adapter, on the meta device."""
        return build_meta_model(self.job.source, self.job.settings)

    def trace(self, variant: Variant) -> Trace:
        if variant not in self._traces:
            path = cache_folder("traces") / f"{self._key(variant)}.json"
            try:
                stored = json.loads(path.read_text())
            except (OSError, ValueError):
                stored = asdict(self._run(variant))
                with suppress(OSError):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_atomically(path, json.dumps(stored))
            lists = {"weights": [Weight(**entry) for entry in stored["weights"]]}
            self._traces[variant] = Trace(**stored | lists | {"spans": [Span(**entry) for entry in stored["spans"]]})
        return self._traces[variant]

    def _key(self, variant: Variant) -> str:
        job = self.job
        config = {name: value for name, value in job.source.config.to_dict().items() if name != "_name_or_path"}
        task = job.task.name, job.task.checksum
        # The key has the configs of the adapter and the teacher, because the files in their folders may be replaced.
        adapter = job.source.adapter and read_model_json(job.source.adapter, "adapter_config.json")
        facts = [config, task, job.source.vocabulary, adapter, variant, job.settings.values_with(Fact.TRACE)]
        facts += [
            job.task.second_model and job.task.second_model.source.config.to_dict(),
            job.source.sentence,
            job.source.quantisation,
            job.source.keeps_tower,
            job.source.processor and job.source.processor.to_dict(),
        ]
        code = package_checksum()
        return xxhash.xxh3_128_hexdigest(json.dumps([*facts, hardware.versions(), code], default=str).encode())

    def _run(self, variant: Variant) -> Trace:
        weights, modules = weights_of(self.outline, self.job, variant), len(list(self.outline.modules()))
        fakes = FakeTensorMode(allow_non_fake_inputs=True)
        model, blocks = cut_down(self.outline, weights, variant, fakes)
        base = base_model(model)
        if self.job.task.is_deterministic:
            turn_off_noise(model)
        if variant.is_cast:
            sum_table_gradients_in_fp32(model)
        if variant.autocasts:
            autocast_grouped_products()
        task, shards = self.job.task, variant.sequence_shards
        paths = FastPaths(logit_transform=[] if self._has_plain_head else None)
        loaded = LoadedModel(model, sequence_shard=SequenceShard(shards) if shards > 1 else None)
        loaded.paths = paths.with_reason("packed_rows", None if _would_pack(self.job, base) else NOT_PACKED)
        scan_chunk, mlps = _scan_chunk(base), mlps_of(base) if variant.tiles_mlps else []
        watch = NoiseWatch()

        def passes() -> list[Span]:
            if loaded.sequence_shard and not loaded.paths.packs:
                raise splitting_error("they cannot be packed")
            with tiled_mlps(mlps):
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
        buffers = sum(buffer.nbytes for buffer in base_model(self.outline).buffers())
        is_ours = (self.job.settings.attn_implementation or "sdpa") == "sdpa"
        can_share = loaded.paths.packs and task.is_causal and is_ours
        return Trace(
            weights,
            blocks,
            spans,
            loaded.paths.packs,
            can_share,
            watch.has_seen_noise,
            self.job.source.vocabulary,
            buffers,
            modules,
            scan_chunk,
        )


def _would_pack(job: Job, model: Any) -> bool:
    """Predict whether the start-up checks will allow packed rows, and if so prepare the model for them."""
    task, images = job.task, job.task.encoder.images
    if not task.can_pack or (images and images.type_names) or (job.settings.torch_compile and not task.is_causal):
        return False
    # A convolution would run from one packed row into the next.
    has_convolution = task.is_causal and any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules())
    return not has_convolution and enable_packing(model) is None


def _scan_chunk(model: nn.Module) -> int:
    """Return how many tokens the model's recurrent layers process at a time, or 0 if it has none."""
    mixer = next((module for module in model.modules() if hasattr(module, "A_log")), None)
    return 0 if mixer is None else 1 if hasattr(mixer, "x_proj") else getattr(mixer, "chunk_size", _USUAL_SCAN_CHUNK)


def _passes(scan_chunk: int) -> tuple[_Pass, _Pass]:
    """Return the batch sizes of the two passes to trace.

    Both passes get the same number of chunks per row, because a recurrent layer loops over a row's chunks.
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
    """Run one pass, and return the recorder's entries and the batch's products of sizes (see `Shape.terms`)."""
    model, base = loaded.module.train(), base_model(loaded.module)
    # Both passes need the same number of packed rows, because attention may run once for each row.
    count = _PASSES[0].rows if loaded.paths.packs else sizes.rows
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
    shape = shape._replace(values=image["images"][0]["values"] if image else 0)
    return entries, shape.terms(sizes.chunks[0], scan_chunk)


def _autocast(variant: Variant) -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=variant.autocasts)


def _held_once(entries: list[Any]) -> set[int]:
    """Return the indices of the allocations that exist once per micro-batch, and not once per packed row.

    The traced batch has two packed rows. So a tensor that each row keeps for the backward pass is allocated twice
    between the same two `Landmark` events. The other allocations exist once: scratch space, which is freed before the
    next event, and a bias that serves all rows.
    """
    once: set[int] = set()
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
        twin: Any = entry if entry == _AN_OPERATOR else next(earlier, None)
        if type(twin) is not type(entry) or twin[0] != entry[0]:
            raise _UnlikePassesError("it runs other operators on longer rows")
        if isinstance(entry, Landmark):
            spans.append(Span(entry.event, entry.name, []))
        elif twin.size and entry.size:
            term, kind = int(known[np.abs(growths - np.log(entry.size / twin.size)).argmin()]), entry.kind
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
