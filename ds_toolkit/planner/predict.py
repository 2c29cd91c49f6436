"""Predict the memory use and speed of a job under one strategy and one set of options."""

import math
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from statistics import fmean
from typing import Any

from ds_toolkit.batching.schedule import Layout
from ds_toolkit.config.deepspeed.generate import Config, Sizing, generate
from ds_toolkit.config.deepspeed.resolve import resolve
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.models.census import census
from ds_toolkit.models.experts import expert_count, experts_per_token
from ds_toolkit.models.inspect.anatomy import Anatomy, owning_part
from ds_toolkit.models.load.build import build_meta_model
from ds_toolkit.ops.attention.ulysses import sequence_sizes
from ds_toolkit.parallel.experts import FAMILIES, require_divisible_experts
from ds_toolkit.parallel.tensor import partition_config
from ds_toolkit.planner.cluster import Cluster
from ds_toolkit.planner.memory import simulate_step
from ds_toolkit.planner.memory_models.base import GRADIENT_WIDTH, PARTS, MemoryModel, Setup, Teacher
from ds_toolkit.planner.placement import anatomy_of, capacities, choose_placement
from ds_toolkit.planner.rollouts import sampling_of
from ds_toolkit.planner.speed import step_cost
from ds_toolkit.planner.steps import SampledSteps
from ds_toolkit.planner.tracing.outline import Variant, weights_of
from ds_toolkit.planner.tracing.shapes import Shape
from ds_toolkit.planner.tracing.timeline import Share, Timeline, stage_share
from ds_toolkit.planner.tracing.trace import Tracer
from ds_toolkit.train.job import Job
from ds_toolkit.train.step.meter import WARM_UP_STEPS

# The bytes per element in which ranks exchange gradients, by the DeepSpeed config's "communication_data_type".
_SENT_WIDTHS = {"fp16": 2, "bf16": 2}
# Assumed memory beside the tensors. A GPU needs its CUDA context, NCCL's buffers, and slack for fragmentation. A CPU
# rank needs as much as a CUDA context for its libraries, and slack for malloc. Slack is a fraction of the tensors.
_CONTEXT_BYTES, _NCCL_BYTES, _GPU_SLACK, _CPU_SLACK = 600 * 2**20, 500 * 2**20, 0.05, 0.4


class UntraceableError(UserError):
    """The planner cannot trace the model, because the model fails on fake tensors, which have shapes but no values."""


@dataclass(frozen=True)
class Candidate:
    """A strategy and its options, with their predicted memory use and speed."""

    strategy: Strategy
    settings: Settings
    devices: int
    # The token limit of a micro-batch of several rows, and how much of that limit the largest micro-batch uses.
    token_budget: int
    used_budget: int
    # The memory that is needed, as a fraction of the capacity, on the device or host where that fraction is highest.
    fill: float
    # The highest peak of any rank during the steps that run.json measures, and its breakdown by purpose.
    peak_bytes: int
    parts: dict[str, int]
    # For the device that comes closest to its capacity in the worst-case step: its tensors, the memory that is
    # assumed beside the tensors, and its capacity.
    needed_bytes: int
    allowance_bytes: int
    capacity_bytes: int
    # Per node: the memory that is offloaded to the host, and the host's total need, which includes any CPU ranks.
    host_bytes: int
    host_needed_bytes: int
    nvme_bytes: int
    sent_bytes_per_step: int
    tokens_per_second: float
    # The fraction of the tokens that is saved by computing common prefixes once.
    shared_token_share: float
    # Whether the parameters and the optimizer state alone exceed the capacity.
    is_hopeless: bool

    @property
    def fits(self) -> bool:
        return self.fill <= 1

    @property
    def device_fill(self) -> float:
        return (self.needed_bytes + self.allowance_bytes) / self.capacity_bytes

    @property
    def fits_device(self) -> bool:
        """Whether the job fits in the devices' memory, regardless of whether offloaded tensors fit in the host's."""
        return self.fits or self.device_fill <= 1


@dataclass
class Case:
    """Simulates the memory of a job's steps under one strategy.

    A `Case` holds what those simulations share: the traced model, and the part of the model on each pipeline stage.
    """

    job: Job
    cluster: Cluster
    timeline: Timeline
    setup: Setup
    # For each pipeline stage: its part of the model, and the memory of its smallest device.
    shares: list[Share]
    capacities: list[int]
    simulated: dict[Any, MemoryModel] = field(default_factory=dict)

    def simulate(self, stage: int, shapes: list[Shape], replica: int, has_stepped: bool = True) -> MemoryModel:
        """Simulate one rank's optimizer step over the micro-batches in `shapes`, and return the memory counts.

        `has_stepped` is false for a run's first step, before which the optimizer has no state.
        """
        strategy = self.job.strategy
        # Under sequence parallelism, a rank computes the loss on at most its own part of the tokens.
        shapes = [
            shape._replace(items=min(shape.items, -(-shape.tokens // strategy.sequence_size))) for shape in shapes
        ]
        in_flight = min(strategy.group_size - stage, len(shapes)) if strategy.is_pipelined else 1
        # Replicas differ in memory only under ZeRO-1 and ZeRO-2.
        key = (stage, tuple(shapes), replica if strategy.zero_stage in (1, 2) else 0, has_stepped)
        if key not in self.simulated:
            self.simulated[key] = simulate_step(
                self.timeline, self.shares[stage], self.setup, shapes, replica, in_flight, has_stepped
            )
        return self.simulated[key]

    def worst_case(self, shapes: list[Shape]) -> list[MemoryModel]:
        """Simulate a step over the micro-batches in `shapes`, and return one `MemoryModel` for each pipeline stage.

        If several ranks run a stage, the result is for the rank with the highest peak memory.
        """
        # Simulate only the first and the last replica, because their ZeRO partitions have the model's largest weights.
        ends = {0, self.setup.replicas - 1}
        by_stage = ([self.simulate(stage, shapes, replica) for replica in ends] for stage in range(len(self.shares)))
        return [max(memories, key=lambda memory: memory.tally.peak) for memories in by_stage]

    @property
    def ranks_per_node(self) -> int:
        return min(self.cluster.per_node, self.job.world.size)

    def tightest(self, memories: list[MemoryModel]) -> tuple[float, int]:
        """Find the pipeline stage whose device is fullest, and return that device's peak bytes and available bytes."""
        peaks = [memory.tally.peak for memory in memories]
        return max(zip(peaks, self.capacities, strict=True), key=lambda pair: pair[0] / pair[1])

    def fills(self, memories: list[MemoryModel]) -> tuple[float, float]:
        """Return two ratios of needed to available memory: first for the fullest device, and then for the host."""
        needed, capacity = self.tightest(memories)
        needed += self.allowance(needed)
        offloaded = self.ranks_per_node * max(memory.host_bytes for memory in memories)
        host = offloaded if self.cluster.on_gpus else offloaded + self.ranks_per_node * needed
        return needed / capacity, host / self.cluster.host_bytes

    def allowance(self, peak: float) -> float:
        """Estimate the bytes that a rank needs in addition to its tensors, whose peak is `peak` bytes.

        For a GPU, the estimate covers the CUDA context, NCCL's buffers and fragmentation. For a CPU rank, the estimate
        covers the libraries and malloc's overhead.

        With --memory_limit, the estimate includes only the memory that counts towards that limit. For a GPU, that is
        the fragmentation. For a CPU rank, the estimate is then zero.
        """
        if self.job.settings.memory_limit:
            return _GPU_SLACK * peak if self.cluster.on_gpus else 0
        if self.cluster.on_gpus:
            return _CONTEXT_BYTES + (_NCCL_BYTES if self.job.world.size > 1 else 0) + _GPU_SLACK * peak
        return _CONTEXT_BYTES + _CPU_SLACK * peak


class Planner:
    """Predicts the memory use and speed of training a job's model and rows on a cluster, under any strategy.

    The job's own strategy and number of ranks are ignored, because each prediction is given a strategy.
    """

    def __init__(self, job: Job, cluster: Cluster, tracer: Tracer | None = None) -> None:
        self.job, self.cluster, self.tracer = job, cluster, tracer or Tracer(job)
        self.steps = SampledSteps(job.with_training_rows())
        # The longest source and target in tokens, and the tokens of a row whose sequences are all that long.
        self.longest_sizes = self.steps.job.rows.longest()
        self.row_tokens = job.task.sequences_per_row * sum(self.longest_sizes)
        self._cases: dict[str, Case] = {}
        self._timeline = cache(self._make_timeline)

    def on(self, cluster: Cluster) -> "Planner":
        """Return a planner for the same job on another cluster. The two planners share their traces of the model."""
        return Planner(self.job, cluster, self.tracer)

    def assumptions(self) -> list[str]:
        """Return the assumptions behind the predictions made so far, each as a clause without a full stop."""
        cases = self._cases.values()
        caches_reference = self.job.task.objective.references is not None
        # Each clause, and whether it applies to this job.
        clauses = {
            f"{self.job.settings.kernel_flag} changes neither memory nor speed, since the planner does not model it": (
                self.job.settings.kernel_flag
            ),
            "with --expert_parallel, the experts of every rank get the same number of tokens": (
                any(case.job.strategy.shards_experts for case in cases)
            ),
            "recurrent layers run in plain PyTorch, which costs more than their fused kernels": (
                self.cluster.on_gpus and any(case.timeline.trace.scan_chunk for case in cases)
            ),
            "all prompts and completions have the maximum length, and no advantage is zero": (
                any(case.setup.sampling for case in cases)
            ),
            "the vision tower's cost is proportional to the pixels, scaled from the largest image": (
                self.steps.costliest_image
            ),
            "the reference's scores are cached; computing them adds a quarter to the time of the first epoch": (
                caches_reference
            ),
            "the teacher's activations are smaller than the student's, and the stages split the teacher equally": (
                not caches_reference and self.job.second_model
            ),
        }
        return [*self.cluster.guesses.values(), *(clause for clause, applies in clauses.items() if applies)]

    def largest_expert_size(self) -> int:
        """Return the largest --expert_parallel that the model allows within one node, or 1 if it allows none."""
        if self.job.source.config.get_text_config().model_type not in FAMILIES:
            return 1
        return math.gcd(expert_count(self._meta_model), self.cluster.per_node)

    def sequence_sizes(self) -> list[int]:
        """Return the values of --sequence_parallel that suit the task and the model, and divide the device count."""
        sizes = sequence_sizes(self.job.source.config) if self.job.task.is_causal else []
        return [size for size in sizes if len(self.cluster.devices) % size == 0]

    @cached_property
    def _anatomy(self) -> Anatomy:
        return anatomy_of(self.job)

    @cached_property
    def _meta_model(self) -> Any:
        return self.job.meta_model()

    def predict(self, strategy: Strategy, settings: Settings, template: Config | None = None) -> Candidate:
        """Predict the job's memory use and speed under this strategy and these settings.

        If training would reject the strategy or the settings, raise the `UserError` that training would raise.
        `template` is the DeepSpeed config to use. By default, a config is generated for the strategy.
        """
        case, cluster = self.case(strategy, settings, template), self.cluster
        job = replace(case.job, settings=settings)
        layout = self._layout(job, case.timeline)
        steps = self.steps.first(layout, job.needs_image_in_each_batch)
        later_steps = self.steps.worst_case(layout, job.needs_image_in_each_batch)
        # Each entry holds the micro-batches of one replica in one step.
        loads = [shapes for step in (*steps, *later_steps) for shapes in step]
        # The highest peak may come with the most tokens, with the largest micro-batch, or with the most image data.
        heaviest = (
            max(loads, key=_bulk),
            max(loads, key=lambda shapes: (max(shape.tokens for shape in shapes), _bulk(shapes))),
            max(loads, key=lambda shapes: (max(shape.values for shape in shapes), _bulk(shapes))),
        )
        worst_case = max(
            map(case.worst_case, heaviest), key=lambda memories: max(memory.tally.peak for memory in memories)
        )
        # On CPUs, run.json measures the peak during the warm-up steps only.
        measured = worst_case
        if not cluster.on_gpus:
            measured = [
                case.simulate(stage, step[rank // strategy.sequence_size], rank, number > 0 or job.resumed is not None)
                for number, step in enumerate(steps[:WARM_UP_STEPS])
                for rank in range(case.setup.replicas)
                for stage in range(len(case.shares))
            ]
        highest = max(measured, key=lambda memory: memory.tally.peak).tally
        needed, capacity = case.tightest(worst_case)
        costs = [
            step_cost(case.timeline, case.shares, case.setup, shapes, cluster, settings.precision)
            for shapes in [max(step, key=lambda shapes: sum(shape.tokens for shape in shapes)) for step in steps[:4]]
        ]
        # The bytes of parameters and optimizer state on each stage. `is_hopeless` compares their sum with the capacity
        # of all stages, because smaller micro-batches may move blocks between stages.
        states = [memory.tally.at_peak["parameters"] + memory.tally.at_peak["optimizer"] for memory in worst_case]
        device_fill, host_fill = case.fills(worst_case)
        return Candidate(
            strategy,
            settings,
            devices=job.world.size * strategy.devices_per_rank,
            token_budget=layout.token_budget,
            used_budget=min(layout.token_budget, max(shape.tokens for shapes in loads for shape in shapes)),
            fill=max(device_fill, host_fill),
            is_hopeless=sum(size + case.allowance(size) for size in states) > sum(case.capacities),
            peak_bytes=round(highest.peak),
            parts={part: round(highest.at_peak[part]) for part in PARTS},
            needed_bytes=round(needed),
            allowance_bytes=round(case.allowance(needed)),
            capacity_bytes=capacity,
            host_bytes=round(case.ranks_per_node * max(memory.host_bytes for memory in worst_case)),
            host_needed_bytes=round(host_fill * cluster.host_bytes),
            nvme_bytes=round(case.ranks_per_node * max(memory.disk_bytes for memory in worst_case)),
            sent_bytes_per_step=round(fmean(cost.sent_bytes for cost in costs)),
            tokens_per_second=fmean(self.steps.tokens[:4]) / fmean(cost.seconds for cost in costs),
            shared_token_share=sum(shape.shared for step in steps for shapes in step for shape in shapes)
            / sum(self.steps.tokens),
        )

    def case(self, strategy: Strategy, settings: Settings, template: Config | None) -> Case:
        """Return the `Case` that simulates the job's memory use under this strategy. The result is cached."""
        # The token budget affects a case only through the assignment of blocks to pipeline stages.
        if not strategy.has_stages:
            settings = settings.updated({"micro_batch_tokens": None})
        key = repr((strategy, settings, template))
        if key not in self._cases:
            self._cases[key] = self._new_case(strategy, settings, template)
        return self._cases[key]

    def _new_case(self, strategy: Strategy, settings: Settings, template: Config | None) -> Case:
        cluster, devices = self.cluster, len(self.cluster.devices)
        ranks = devices // strategy.devices_per_rank if strategy.data_parallel else 1
        world = replace(self.job.world, rank=0, size=ranks)
        job = replace(self.steps.job, strategy=strategy, settings=settings, world=world)
        sizes, config = capacities(job, cluster), Config()
        if strategy.uses_deepspeed:
            sizing = Sizing.of(job.source.config.to_dict(), min(sizes))
            config = resolve(template or generate(strategy), settings, strategy, sizing, settings.nvme_path or "auto")
        if strategy.shards_tensors:
            partition_config(self.tracer.outline, strategy.group_size)
        if strategy.shards_experts:
            require_divisible_experts(self._meta_model, strategy.expert_size)
        text = job.source.config.get_text_config()
        window, heads = getattr(text, "sliding_window", None), getattr(text, "num_attention_heads", None) or 1
        variant = Variant(
            is_cast=strategy.uses_deepspeed and settings.precision != "fp32",
            autocasts=not strategy.uses_deepspeed and settings.precision != "fp32",
            recomputed_every=settings.recomputed_every,
            unties=strategy.has_stages and bool(getattr(job.source.config, "tie_word_embeddings", False)),
            tensor_shards=strategy.tensor_size,
            expert_shards=strategy.expert_size,
            generation=min(device.generation for device in cluster.devices),
            masks_windows=bool(window and job.rows.longest()[0] >= window),
            sequence_shards=strategy.sequence_size,
            tiles_mlps=bool(settings.tiled_mlp),
            offloads_activations=settings.offloads_activations,
            image_size=self.steps.costliest_image,
        )
        timeline = self._timeline(variant)
        setup = Setup(
            strategy,
            config.get("zero_optimization", {}),
            settings.optim,
            len(job.dims.data_group),
            cluster.on_gpus,
            settings.ddp_keeps_buckets,
            job.coalesces,
            balances=bool(settings.router_aux_loss_coef),
            recomputed_share=1 / settings.recomputed_every if settings.recomputes else 0,
            experts_per_token=experts_per_token(job.source.config),
            extra_passes=job.task.objective.extra_passes,
            sampling=sampling_of(job),
            autocasts=variant.autocasts,
            teacher=self._teacher(job, variant),
            offloads_activations=variant.offloads_activations,
            key_share=(getattr(text, "num_key_value_heads", None) or heads) / heads,
            sent_gradient_width=_SENT_WIDTHS.get(str(config.get("communication_data_type")).lower(), GRADIENT_WIDTH),
        )
        return Case(job, cluster, timeline, setup, self._shares(job, timeline), sizes)

    def _make_timeline(self, variant: Variant) -> Timeline:
        try:
            return Timeline(self.tracer.trace(variant), self.cluster.on_gpus)
        except UserError:
            raise
        except Exception as error:
            # Tracing runs the model's code on fake tensors, and that code may raise any exception.
            raise UntraceableError(
                f"This model cannot be traced without its weights ({first_line(error)[:200]}). Measure it with "
                "`ds-toolkit benchmark` instead."
            ) from error

    def _shares(self, job: Job, timeline: Timeline) -> list[Share]:
        """Return the part of the model that each pipeline stage holds.

        Without a pipeline, the list has one entry, which is the whole model.
        """
        if not job.strategy.has_stages:
            return [
                Share(timeline.forward, timeline.backward, dict(enumerate(timeline.weights)), owners=timeline.owners)
            ]
        anatomy = self._anatomy
        placement = choose_placement(job, anatomy, self.cluster)
        parts = [{owning_part(name, anatomy.parts) for name in weight.names} for weight in timeline.weights]
        shares = []
        for stage in range(job.strategy.group_size):
            # Match blocks by module path, since a model may have blocks that text never passes through.
            paths = {block.path for block in anatomy.blocks}.difference(placement.blocks_outside(stage))
            blocks = {index for index, path in enumerate(timeline.blocks) if path in paths}
            held = {part for device, span in placement.runs() if device == stage for part in anatomy.parts_of(span)}
            if job.strategy.is_in_process:
                held = {part for part, device in placement.part_devices().items() if device == stage}
            share = stage_share(timeline, blocks, {index for index, names in enumerate(parts) if names & held})
            if job.strategy.uses_deepspeed and not any(weight.is_trained for weight in share.weights.values()):
                raise UserError(
                    "Some stage has nothing to train. Let --lora_target_modules name layers of every block, or use "
                    "--strategy zero3."
                )
            shares.append(share)
        return shares

    def _layout(self, job: Job, timeline: Timeline) -> Layout:
        """Return the `Layout`, which tells the scheduler how to divide a step's rows into micro-batches.

        The layout may use two optimisations: packing rows into one sequence, and computing a prefix that rows share
        only once. Training tests both on the real model at start-up. The planner has no real model, so it predicts the
        results of those tests from a pass on fake tensors.
        """
        trace, requested = timeline.trace, job.settings.share_prefixes
        is_noisy = trace.is_noisy or bool(job.settings.forwarded.get("neftune_noise_alpha"))
        shares = trace.can_share and (not is_noisy if requested is None else requested)
        return replace(job.layout(job.token_budget(job.rows)), packed=trace.packs, shares=shares)

    def _teacher(self, job: Job, variant: Variant) -> Teacher | None:
        if job.second_model is None or job.task.objective.references is not None:
            return None
        weights = weights_of(self._teacher_outline, job.second_model, variant._replace(is_cast=True, tensor_shards=1))
        sizes = [weight.elements * weight.width for weight in weights]
        head = max(size for size, weight in zip(sizes, weights, strict=True) if weight.is_embedding)
        return Teacher(sum(sizes), head, census(self._teacher_outline).active / census(self.tracer.outline).active)

    @cached_property
    def _teacher_outline(self) -> Any:
        assert self.job.second_model
        return build_meta_model(self.job.second_model.source, self.job.second_model.settings)


def _bulk(shapes: list[Shape]) -> tuple[bool, int]:
    """Return a sort key that is larger for a step that needs more memory. `shapes` are the step's micro-batches.

    A step with several micro-batches sorts above a step with one, because the second micro-batch runs while the first
    micro-batch's gradients are in memory.
    """
    return len(shapes) > 1, sum(shape.tokens for shape in shapes[:2])
