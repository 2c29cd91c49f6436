"""Predict the memory use and speed of a job under one strategy and one set of options."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import fmean
from typing import Any, NamedTuple

from ds_toolkit.batching.schedule import Layout
from ds_toolkit.config.deepspeed.generate import Config, Sizing, generate
from ds_toolkit.config.deepspeed.resolve import resolve
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.models.census import census
from ds_toolkit.models.experts import expert_count, experts_per_token
from ds_toolkit.models.inspect.anatomy import Anatomy, owning_part
from ds_toolkit.models.inspect.recurrent_state import state_size
from ds_toolkit.models.load.build import build_meta_model
from ds_toolkit.ops.attention.ulysses import sequence_sizes
from ds_toolkit.parallel.experts import division_disabled_reason, require_divisible_experts
from ds_toolkit.parallel.tensor import partition_config
from ds_toolkit.planner.case import Case
from ds_toolkit.planner.cluster import Cluster
from ds_toolkit.planner.memory_models.base import GRADIENT_WIDTH, PARTS, Setup, Teacher
from ds_toolkit.planner.placement import anatomy_of, capacities, choose_placement
from ds_toolkit.planner.rollouts import key_value_elements, sampling_of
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
# The speed is predicted from this many of the run's first steps.
_TIMED_STEPS = 4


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
    # Per node: the host memory for a background save's copy of a checkpoint. Without room for it, a save waits instead.
    save_copy_bytes: int
    sent_bytes_per_step: int
    tokens_per_second: float
    # The fraction of the tokens that is saved by computing common prefixes once.
    shared_token_share: float
    # Whether the parameters and the optimizer state alone exceed the capacity.
    is_hopeless: bool
    # Whether the planner took a smaller token budget than the speed calls for, to save memory.
    is_budget_lowered: bool = False

    @property
    def fits_at_full_speed(self) -> bool:
        """Whether the job fits in memory without giving up speed for it."""
        return self.fits and not self.is_budget_lowered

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


class Speed(NamedTuple):
    tokens_per_second: float
    sent_bytes_per_step: int


class Planner:
    """Predicts the memory use and speed of training a job's model and rows on a cluster, under any strategy.

    The job's own strategy and number of ranks are ignored, because each prediction is given a strategy.
    """

    def __init__(
        self, job: Job, cluster: Cluster, tracer: Tracer | None = None, run_tokens: float | None = None
    ) -> None:
        """`run_tokens` is the number of tokens in the whole run. By default it is estimated from the first steps."""
        self.job, self.cluster, self.tracer = job, cluster, tracer or Tracer(job)
        self.steps = SampledSteps(job.with_training_rows())
        self.run_tokens = run_tokens or fmean(self.steps.tokens) * job.step_count()
        # The longest source and target in tokens, and the tokens of a row whose sequences are all that long.
        self.longest_sizes = self.steps.job.rows.longest()
        self.row_tokens = job.task.sequences_per_row * sum(self.longest_sizes)
        self._cases: dict[str, Case] = {}
        self._timeline = cache(self._make_timeline)

    def on(self, cluster: Cluster) -> "Planner":
        """Return a planner for the same job on another cluster. The two planners share their traces of the model."""
        return Planner(self.job, cluster, self.tracer, self.run_tokens)

    def assumptions(self) -> list[str]:
        """Return the assumptions behind the predictions made so far, each as a clause without a full stop."""
        cases = self._cases.values()
        caches_reference = self.job.task.objective.references is not None
        # Each clause, and whether it applies to this job.
        clauses = {
            "--use_liger_kernel changes neither memory nor speed, since the planner does not model it": (
                self.job.settings.use_liger_kernel
            ),
            "--torch_compile spends no time on compiling": any(case.timeline.trace.is_compiled for case in cases),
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
        if division_disabled_reason(self.tracer.outline):
            return 1
        return math.gcd(expert_count(self.tracer.outline), self.cluster.per_node)

    def sequence_sizes(self) -> list[int]:
        """Return the values of --sequence_parallel that suit the task and the model, and divide the device count."""
        sizes = sequence_sizes(self.job.source.config) if self.job.task.is_causal else []
        return [size for size in sizes if len(self.cluster.devices) % size == 0]

    @cached_property
    def _anatomy(self) -> Anatomy:
        return anatomy_of(self.job)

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
        speed = self.speed(case, settings)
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
            save_copy_bytes=round(case.save_copy_bytes),
            sent_bytes_per_step=speed.sent_bytes_per_step,
            tokens_per_second=speed.tokens_per_second,
            shared_token_share=sum(shape.shared for step in steps for shapes in step for shape in shapes)
            / sum(self.steps.tokens),
        )

    def speed(self, case: Case, settings: Settings) -> Speed:
        """Predict the speed of a `Case` with the token budget in `settings`. This is much quicker than `predict`."""
        job = replace(case.job, settings=settings)
        steps = self.steps.first(self._layout(job, case.timeline), job.needs_image_in_each_batch, _TIMED_STEPS)
        # Each step takes as long as its replica with the most tokens.
        slowest = [max(step, key=lambda shapes: sum(shape.tokens for shape in shapes)) for step in steps]
        costs = [
            step_cost(case.timeline, case.shares, case.setup, shapes, self.cluster, settings.precision)
            for shapes in slowest
        ]
        seconds, sent_bytes = fmean(cost.seconds for cost in costs), fmean(cost.sent_bytes for cost in costs)
        return Speed(fmean(self.steps.tokens[:_TIMED_STEPS]) / seconds, round(sent_bytes))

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
            require_divisible_experts(self.tracer.outline, strategy.expert_size)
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
            is_selective=bool(settings.selective_checkpointing),
            is_compiled=settings.torch_compile,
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
            sampling=sampling_of(job, self.tracer.outline, timeline.trace.packs),
            autocasts=variant.autocasts,
            teacher=self._teacher(job, variant),
            offloads_activations=variant.offloads_activations,
            key_share=(getattr(text, "num_key_value_heads", None) or heads) / heads,
            cached_elements=key_value_elements(job, 1) if job.task.is_causal else 0,
            state_elements=sum(state_size(self.tracer.outline)),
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

        The layout may use three optimisations: packing rows into one sequence, computing a prefix that rows share only
        once, and caching such a prefix. Training tests these on the real model at start-up. The planner has no real
        model, so it predicts the results of those tests from a pass on fake tensors.
        """
        trace, requested = timeline.trace, job.settings.share_prefixes
        is_noisy = trace.is_noisy or bool(job.settings.forwarded.get("neftune_noise_alpha"))
        shares = trace.can_share and (not is_noisy if requested is None else requested)
        caches = shares and not is_noisy and job.prefix_cache_disabled_reason is None
        return replace(
            job.layout(job.token_budget(job.rows)), packed=trace.packs, shares=shares, caches_prefixes=caches
        )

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
