"""The prediction for one strategy with its options."""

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
from ds_toolkit.models.census import Census, census
from ds_toolkit.models.experts import expert_count, experts_per_token
from ds_toolkit.models.inspect.anatomy import Anatomy, owning_part
from ds_toolkit.models.load.build import build_meta_model
from ds_toolkit.ops.attention.ulysses import sequence_sizes
from ds_toolkit.parallel.experts import FAMILIES, require_divisible_experts
from ds_toolkit.parallel.tensor import partition_config
from ds_toolkit.planner.cluster import Cluster
from ds_toolkit.planner.memory import play_step
from ds_toolkit.planner.memory_models import PARTS
from ds_toolkit.planner.memory_models.base import GRADIENT_WIDTH, MemoryModel, Setup, Teacher
from ds_toolkit.planner.placement import anatomy_of, capacities, choose_placement
from ds_toolkit.planner.rollouts import sampling_of
from ds_toolkit.planner.search import largest_batch
from ds_toolkit.planner.speed import step_cost
from ds_toolkit.planner.steps import SampledSteps
from ds_toolkit.planner.tracing.outline import Variant, weights_of
from ds_toolkit.planner.tracing.shapes import Shape
from ds_toolkit.planner.tracing.timeline import Share, Timeline, share_of
from ds_toolkit.planner.tracing.trace import Tracer
from ds_toolkit.tokenize.encoder import USUAL_LENGTH
from ds_toolkit.train.job import Job
from ds_toolkit.train.step.meter import WARM_UP_STEPS

_LARGEST_BATCH, _LONGEST_ROW = 4096, 2**24
# The bytes of a gradient on its way, by a DeepSpeed file's "communication_data_type".
_SENT_WIDTHS = {"fp16": 2, "bf16": 2}
# Assumed. On a GPU: its CUDA context, NCCL's buffers, and the allocator's slack. On a CPU: the libraries, and malloc's.
_CONTEXT_BYTES, _NCCL_BYTES, _GPU_SLACK, _CPU_SLACK = 600 * 2**20, 500 * 2**20, 0.05, 0.4


class UntraceableError(UserError):
    """The model cannot run on tensors without values."""


@dataclass(frozen=True)
class Candidate:
    """A strategy with its predicted memory and speed."""

    strategy: Strategy
    settings: Settings
    devices: int
    # The most tokens that a micro-batch of several rows may have, and as many of those as the steps use.
    token_budget: int
    used_budget: int
    # The share of its capacity that the fullest device, or the host, needs.
    fill: float
    # Of the fullest rank, over the steps that run.json measures, and that peak by purpose.
    peak_bytes: int
    parts: dict[str, int]
    # Of the device that is nearest to its capacity, in the fullest step.
    needed_bytes: int
    allowance_bytes: int
    capacity_bytes: int
    # For each node: what is offloaded to its host, and all that the host must hold, which includes CPU ranks.
    host_bytes: int
    host_needed_bytes: int
    nvme_bytes: int
    sent_bytes_per_step: int
    tokens_per_second: float
    # The share of the tokens that common prefixes save.
    shared_token_share: float
    # Whether it would not fit even without activations.
    is_hopeless: bool

    @property
    def fits(self) -> bool:
        return self.fill <= 1

    @property
    def device_fill(self) -> float:
        return (self.needed_bytes + self.allowance_bytes) / self.capacity_bytes

    @property
    def fits_device(self) -> bool:
        """Whether it fits, or only the host has too little."""
        return self.fits or self.device_fill <= 1


@dataclass
class _Case:
    """A strategy with its options, worked out as far as no micro-batch matters."""

    job: Job
    timeline: Timeline
    setup: Setup
    shares: list[Share]
    capacities: list[int]
    played: dict[Any, MemoryModel] = field(default_factory=dict)

    def play(self, stage: int, shapes: list[Shape], replica: int, has_stepped: bool = True) -> MemoryModel:
        strategy = self.job.strategy
        # A rank's loss has no more positions than the rank has tokens.
        shapes = [each._replace(items=min(each.items, -(-each.tokens // strategy.sequence_size))) for each in shapes]
        in_flight = min(strategy.group_size - stage, len(shapes)) if strategy.is_pipelined else 1
        # Only ZeRO-1 and ZeRO-2 treat replicas differently.
        key = (stage, tuple(shapes), replica * (strategy.zero_stage in (1, 2)), has_stepped)
        if key not in self.played:
            self.played[key] = play_step(
                self.timeline, self.shares[stage], self.setup, shapes, replica, in_flight, has_stepped
            )
        return self.played[key]

    def fullest(self, shapes: list[Shape]) -> list[MemoryModel]:
        """The fullest rank of each stage. The ends of a partitioned model hold its largest weights."""
        ends = {0, self.setup.replicas - 1}
        by_stage = ([self.play(stage, shapes, replica) for replica in ends] for stage in range(len(self.shares)))
        return [max(memories, key=lambda memory: memory.tally.peak) for memories in by_stage]


class Predictor:
    """Predicts any strategy for one model, its rows and one cluster. The job's own strategy and world do not matter."""

    def __init__(self, job: Job, cluster: Cluster) -> None:
        assert job.train is not None
        self.job, self.cluster, self.tracer = job, cluster, Tracer(job)
        self._trained = job.with_training_rows()
        self._sample = SampledSteps(self._trained)
        # The most tokens that a sequence has in each stack, and those of a row of such sequences.
        self.longest_sizes = self._trained.rows.longest()
        self.row_tokens = job.task.sequences_per_row * sum(self.longest_sizes)
        self._cases: dict[str, _Case] = {}
        self._timeline = cache(self._make_timeline)

    def on(self, cluster: Cluster) -> "Predictor":
        other = Predictor(self.job, cluster)
        other.tracer = self.tracer
        return other

    def assumptions(self) -> list[str]:
        """What the predictions take for granted, as clauses."""
        flag = self.job.settings.kernel_flag
        clauses = [*self.cluster.guesses.values(), *[f"{flag}, which is not modelled, changes nothing"] * bool(flag)]
        cases = self._cases.values()
        if any(case.job.strategy.shards_experts for case in cases):
            clauses.append("with --expert_parallel, every rank's experts get as many tokens")
        if self.cluster.on_gpus and any(case.timeline.trace.scan_chunk for case in cases):
            clauses.append("recurrent layers run in plain PyTorch, which takes more than their fused kernels")
        if any(case.setup.sampling for case in cases):
            clauses.append("prompts are the longest, every completion is as long as allowed, and all have an advantage")
        if self._sample.costliest_image:
            clauses.append("the vision tower's needs grow in step with the pixels, from the costliest image")
        if self.job.task.objective.references is not None:
            clauses.append(
                "the reference is cached; its one forward pass over the rows adds a quarter to the first epoch"
            )
        elif self.job.second_model:
            clauses.append(
                "the teacher's activations are smaller than the student's, and stages hold equal shares of it"
            )
        return clauses

    def census(self) -> Census:
        return census(self.tracer.outline)

    def expert_sizes(self) -> list[int]:
        """The values of --expert_parallel that suit the model and stay within a node."""
        if self.job.source.config.get_text_config().model_type not in FAMILIES:
            return []
        count, ranks = expert_count(self._meta_model), self.cluster.per_node
        return [size for size in range(2, ranks + 1) if ranks % size == 0 == count % size]

    def sequence_sizes(self) -> list[int]:
        """The values of --sequence_parallel that suit the task and the model, and leave whole replicas."""
        sizes = sequence_sizes(self.job.source.config) if self.job.task.is_causal else []
        return [size for size in sizes if len(self.cluster.devices) % size == 0]

    @cached_property
    def _anatomy(self) -> Anatomy:
        return self.job.placement.anatomy if self.job.placement else anatomy_of(self.job)

    @cached_property
    def _meta_model(self) -> Any:
        return self.job.meta_model()

    def predict(self, strategy: Strategy, settings: Settings, template: Config | None = None) -> Candidate:
        """Predict one strategy, or raise the `UserError` with which a run would be refused."""
        case, cluster = self._case(strategy, settings, template), self.cluster
        job = replace(case.job, settings=settings)
        layout = self._layout(job, case.timeline)
        steps = self._sample.scheduled(layout, job.needs_image_in_each_batch)
        worst = self._sample.worst(layout, job.needs_image_in_each_batch)
        shares = [shapes for step in (*steps, *worst) for shapes in step]
        # The step with the largest micro-batch, or with the most images, may take more than that with the most tokens.
        most = (
            max(shares, key=_bulk),
            max(shares, key=lambda shapes: (max(each.tokens for each in shapes), _bulk(shapes))),
            max(shares, key=lambda shapes: (max(each.values for each in shapes), _bulk(shapes))),
        )
        fullest = max(map(case.fullest, most), key=lambda memories: max(each.tally.peak for each in memories))
        memories = fullest
        if not cluster.on_gpus:
            memories = [
                case.play(stage, step[holder // strategy.sequence_size], holder, number > 0 or job.resumed is not None)
                for number, step in enumerate(steps[:WARM_UP_STEPS])
                for holder in range(case.setup.replicas)
                for stage in range(len(case.shares))
            ]
        top = max(memories, key=lambda memory: memory.tally.peak).tally
        needed, capacity = self._tightest(case, [memory.tally.peak for memory in fullest])
        host, disk = (self._of_a_node(job, fullest, name) for name in ("host_bytes", "disk_bytes"))
        costs = [
            step_cost(case.timeline, case.shares, case.setup, shapes, cluster, settings.precision)
            for shapes in [max(step, key=lambda shapes: sum(shape.tokens for shape in shapes)) for step in steps[:4]]
        ]
        tokens = fmean(self._sample.tokens[:4])
        # Of all stages together, since smaller micro-batches may move blocks from one to another.
        states = [each.tally.at_peak["parameters"] + each.tally.at_peak["optimizer"] for each in fullest]
        fills = self._fills(case, fullest)
        return Candidate(
            strategy,
            settings,
            job.world.size * strategy.devices_per_rank,
            layout.token_budget,
            min(layout.token_budget, max(each.tokens for shapes in shares for each in shapes)),
            fill=max(fills),
            is_hopeless=sum(each + self._allowance(job, each) for each in states) > sum(case.capacities),
            peak_bytes=round(top.peak),
            parts={part: round(top.at_peak[part]) for part in PARTS},
            needed_bytes=round(needed),
            allowance_bytes=round(self._allowance(job, needed)),
            capacity_bytes=capacity,
            host_bytes=round(host),
            host_needed_bytes=round(fills[1] * cluster.host_bytes),
            nvme_bytes=round(disk),
            sent_bytes_per_step=round(fmean(cost.sent_bytes for cost in costs)),
            tokens_per_second=tokens / fmean(cost.seconds for cost in costs),
            shared_token_share=sum(shape.shared for step in steps for shapes in step for shape in shapes)
            / sum(self._sample.tokens),
        )

    def largest_batch(self, strategy: Strategy, settings: Settings, template: Config | None = None) -> int:
        """The most longest rows in a micro-batch that fit, in a step of many such, to within 5%."""
        case = self._case(strategy, settings, template)
        source, target = self.longest_sizes
        row = (max(settings.max_length or 0, source), settings.max_target_length or target)

        def attempt(batch: int) -> dict[str, Any]:
            shape = self._sample.micro_batch(row, batch * self.job.task.sequences_per_row, case.timeline.trace.packs)
            return _outcome(self._fills(case, case.fullest([shape] * max(2, strategy.least_micro_batches)))[0])

        return int(largest_batch(attempt, 1, 1, _LARGEST_BATCH)["rows"])

    def largest_budget(self, strategy: Strategy, settings: Settings, template: Config | None = None) -> int:
        """The largest budget whose full micro-batches fit, to within 5% and up to that of the settings, or 0."""
        assert settings.micro_batch_tokens
        rows, together = self._trained.rows, self.job.task.sequences_per_row
        # Budgets are multiples of a power of two, about a quarter of a row.
        unit = 2 ** max(0, min(self.row_tokens, USUAL_LENGTH, settings.micro_batch_tokens).bit_length() - 3)

        def attempt(units: int) -> dict[str, Any]:
            # Where there are stages, their blocks are placed anew for each budget.
            case = self._case(strategy, settings.updated({"micro_batch_tokens": units * unit}), template)
            packs = case.timeline.trace.packs
            full = self._sample.full_micro_batch(units * unit, packs)
            if full is None:
                return _outcome(0)
            shapes = [full] * max(2, strategy.least_micro_batches)
            # Only in a pipeline is a row above the budget in memory together with other micro-batches.
            if strategy.is_pipelined and self.row_tokens > units * unit:
                shapes[0] = self._sample.micro_batch(self.longest_sizes, together, packs)
            return _outcome(self._fills(case, case.fullest(shapes))[0])

        shortest = together * int(rows.sequences.sizes.sum(axis=1).min())
        start = max(4, -(-shortest // unit))
        budget = unit * int(largest_batch(attempt, 1, start, settings.micro_batch_tokens // unit)["rows"])
        if shortest == self.row_tokens:
            # Rows of one length cannot use a part of a row.
            budget -= budget % shortest
        return budget if budget >= shortest else 0

    def longest_row(self, strategy: Strategy, settings: Settings, template: Config | None = None) -> int:
        """The largest --max_length that fits, a row to a micro-batch and all of it learnt, to within 5%."""
        case, count = self._case(strategy, settings, template), self.job.task.sequences_per_row
        source, target = self.longest_sizes
        rounds = -(-(settings.global_batch_size or 1) // case.job.dims.data)

        def attempt(length: int) -> dict[str, Any]:
            shape = self._sample.micro_batch((length, target), count, case.timeline.trace.packs)
            shapes = [shape] * min(rounds, max(2, strategy.least_micro_batches))
            return _outcome(max(self._fills(case, case.fullest(shapes))))

        if attempt(2)["status"] != "ok":
            return 0
        return int(largest_batch(attempt, 1, source, _LONGEST_ROW)["rows"])

    def _fills(self, case: _Case, memories: list[MemoryModel]) -> tuple[float, float]:
        """The shares of their capacity that the tightest device needs, and the host."""
        job, cluster = case.job, self.cluster
        needed, capacity = self._tightest(case, [memory.tally.peak for memory in memories])
        needed += self._allowance(job, needed)
        ranks_on_host = 0 if cluster.on_gpus else min(cluster.per_node, job.world.size)
        host = self._of_a_node(job, memories, "host_bytes") + ranks_on_host * needed
        return needed / capacity, host / cluster.host_bytes

    def _of_a_node(self, job: Job, memories: list[MemoryModel], name: str) -> float:
        return float(min(self.cluster.per_node, job.world.size) * max(getattr(each, name) for each in memories))

    def _tightest(self, case: _Case, peaks: list[float]) -> tuple[float, int]:
        return max(zip(peaks, case.capacities, strict=True), key=lambda pair: pair[0] / pair[1])

    def _allowance(self, job: Job, peak: float) -> float:
        """The memory that a rank needs beside its tensors.

        A --memory_limit bounds a GPU's allocator, and a CPU's tensors, and nothing else.
        """
        if job.settings.memory_limit:
            return _GPU_SLACK * peak * self.cluster.on_gpus
        if self.cluster.on_gpus:
            return _CONTEXT_BYTES + _NCCL_BYTES * (job.world.size > 1) + _GPU_SLACK * peak
        return _CONTEXT_BYTES + _CPU_SLACK * peak

    def _case(self, strategy: Strategy, settings: Settings, template: Config | None) -> _Case:
        # The budget matters only to the placement of blocks.
        if not strategy.has_stages:
            settings = settings.updated({"micro_batch_tokens": None})
        key = repr((strategy, settings, template))
        if key not in self._cases:
            self._cases[key] = self._new_case(strategy, settings, template)
        return self._cases[key]

    def _new_case(self, strategy: Strategy, settings: Settings, template: Config | None) -> _Case:
        cluster, devices = self.cluster, len(self.cluster.devices)
        ranks = devices // strategy.devices_per_rank if strategy.data_parallel else 1
        world = replace(self.job.world, rank=0, size=ranks)
        job = replace(self._trained, strategy=strategy, settings=settings, world=world)
        sizes, config = capacities(job, cluster), None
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
            image_size=self._sample.costliest_image,
        )
        timeline = self._timeline(variant)
        zero = (config or {}).get("zero_optimization", {})
        sent_type = str((config or {}).get("communication_data_type")).lower()
        setup = Setup(
            strategy,
            zero,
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
            sent_gradient_width=_SENT_WIDTHS.get(sent_type, GRADIENT_WIDTH),
        )
        return _Case(job, timeline, setup, self._shares(job, timeline), sizes)

    def _make_timeline(self, variant: Variant) -> Timeline:
        try:
            return Timeline(self.tracer.trace(variant), self.cluster.on_gpus)
        except UserError:
            raise
        except Exception as error:
            # A model's own code runs here, on tensors without values, and may fail in any way.
            raise UntraceableError(
                f"This model cannot be traced without its weights ({first_line(error)[:200]}). Measure it with "
                "`ds-toolkit benchmark` instead."
            ) from error

    def _shares(self, job: Job, timeline: Timeline) -> list[Share]:
        if not job.strategy.has_stages:
            return [share_of(timeline)]
        anatomy = self._anatomy
        placement = choose_placement(job, anatomy, self.cluster)
        parts = [{owning_part(name, anatomy.parts) for name in weight.names} for weight in timeline.weights]
        shares = []
        for stage in range(job.strategy.group_size):
            # By path, since a model may have stacks that text never passes through.
            paths = {block.path for block in anatomy.blocks}.difference(placement.blocks_outside(stage))
            blocks = {index for index, path in enumerate(timeline.blocks) if path in paths}
            own = {part for device, span in placement.runs() if device == stage for part in anatomy.parts_of(span)}
            if job.strategy.is_in_process:
                own = {part for part, device in placement.part_devices().items() if device == stage}
            shares.append(share_of(timeline, blocks, {index for index, names in enumerate(parts) if names & own}))
        if job.strategy.uses_deepspeed and not all(any(w.is_trained for w in each.weights.values()) for each in shares):
            raise UserError(
                "Some stage has nothing to train. Let --lora_target_modules name layers of every block, or use "
                "--strategy zero3."
            )
        return shares

    def _layout(self, job: Job, timeline: Timeline) -> Layout:
        trace, asked = timeline.trace, job.settings.share_prefixes
        is_noisy = trace.is_noisy or bool(job.settings.forwarded.get("neftune_noise_alpha"))
        shares = trace.can_share and (not is_noisy if asked is None else asked)
        return replace(job.layout(job.token_budget(job.rows)), packed=trace.packs, shares=shares)

    def _teacher(self, job: Job, variant: Variant) -> Teacher | None:
        if job.second_model is None or job.task.objective.references is not None:
            return None
        weights = weights_of(self._teacher_outline, job.second_model, variant._replace(is_cast=True, tensor_shards=1))
        sizes = [each.elements * each.width for each in weights]
        head = max(size for size, each in zip(sizes, weights, strict=True) if each.is_embedding)
        return Teacher(sum(sizes), head, census(self._teacher_outline).active / self.census().active)

    @cached_property
    def _teacher_outline(self) -> Any:
        assert self.job.second_model
        return build_meta_model(self.job.second_model.source, self.job.second_model.settings)


def _outcome(fill: float) -> dict[str, Any]:
    return {"status": "ok" if fill <= 1 else "out of memory", "value": fill}


def _bulk(shapes: list[Shape]) -> tuple[bool, int]:
    """Order steps by the memory that they take. A second micro-batch runs beside the first one's gradients."""
    return len(shapes) > 1, sum(shape.tokens for shape in shapes[:2])
