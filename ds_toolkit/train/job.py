"""Define `Job`, which holds everything that one rank needs to know about a run.

A job has the task, the tokenised rows, the settings and the parallel strategy. From these it derives which rows each
optimizer step trains on, and how many tokens a micro-batch may have.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import TrainingArguments

from ds_toolkit.batching.batches import Batch
from ds_toolkit.batching.schedule import Layout
from ds_toolkit.batching.steps import Position, StepOrder, plan_step, saved_tokens
from ds_toolkit.checkpoints.data_record import has_same_raw_rows
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.config.exclusions import require_compatible
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import ParallelDims, Strategy
from ds_toolkit.data.rows import Rows
from ds_toolkit.data.streaming.stream import Stream
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.models.inspect.fp16_overflow import known_overflow
from ds_toolkit.models.inspect.meta_model import traceable_meta_model
from ds_toolkit.models.inspect.plain_decoders import is_plain_decoder
from ds_toolkit.models.load.build import DTYPES
from ds_toolkit.models.load.second_model import second_model_settings
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.attention.ulysses import require_divisible_heads
from ds_toolkit.parallel.device_map import Placement
from ds_toolkit.tasks.features import features_of
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.task import Task
from ds_toolkit.tokenize.encoder import USUAL_LENGTH
from ds_toolkit.utils import hardware

# The fixed cost of one more micro-batch, in tokens. The cost arises because each micro-batch reads all weights again,
# and small kernels leave a GPU idle.
_MICRO_BATCH_COST = {"cpu": 64, "cuda": 1024}
# How many steps are scheduled in advance to predict a run.
SAMPLED_STEPS = 16
# The target length to assume for an encoder-decoder when no row gives one.
_USUAL_TARGET_LENGTH = 256


def usual_sizes(task: Task) -> tuple[int, int]:
    """Return the source length and the target length, in tokens, to assume for a row when there is no data."""
    # For an embedding model, the target is a row's later texts.
    usual = (task.settings.max_target_length or _USUAL_TARGET_LENGTH) if task.generates else task.encoder.usual_length
    return task.encoder.usual_length, min(task.encoder.longest_target(), usual)


def overflow_in(task: Task) -> str | None:
    """Return a warning if the task's model, teacher or reference model is known to overflow in fp16, or else None."""
    configs = [owner.source.config for owner in (task, task.second_model) if owner]
    return next(filter(None, map(known_overflow, configs)), None)


def is_budget_open(settings: Settings) -> bool:
    """Return whether the user has set no micro-batch size, so that the planner may choose it."""
    return not settings.given & {"per_device_train_batch_size", "micro_batch_tokens"}


class Beginning(NamedTuple):
    """The step and epoch at which a job's learning-rate schedule starts.

    Both are 0, unless the job is a second or later `fit` call on the same `Model`.
    """

    step: int = 0
    epoch: int = 0


@dataclass(frozen=True)
class Job:
    """One rank's description of a run: the settings, the parallel strategy, the task and the tokenised rows."""

    settings: Settings
    strategy: Strategy
    world: World
    task: Task
    train: Rows | None
    validation: Rows | None
    test: Rows | None
    placement: Placement | None = None
    # The placement of the teacher or the reference model.
    second_placement: Placement | None = None
    # The facts that a run must share with a checkpoint to resume it, and the checkpoint that this job resumes.
    identity: dict[str, Any] = field(default_factory=dict)
    resumed: Checkpoint | None = None
    # What checkpoints record about the rows and their tokenisation.
    data: dict[str, Any] = field(default_factory=dict)
    # In a run with images: the vision tower's work for one pixel value, in tokens of the language model.
    tokens_per_value: float = 0.0
    began: Beginning = field(default_factory=Beginning)
    # The config that DeepSpeed was given. It is set once the trainer is built.
    ds_config: dict[str, Any] | None = None
    # The model and its fast paths. Set-up fills this in, and all copies of the job share it.
    loaded: LoadedModel = field(default_factory=LoadedModel)
    # Whether the ranks get a model that is loaded already, as from `Model`. Tensor parallelism has to load its own.
    is_model_given: bool = False
    # Under --streaming: where the training rows come from. `train` then has only those that are being trained on.
    stream: Stream | None = None

    def __post_init__(self) -> None:
        require_compatible(self.settings, features_of(type(self.task), self.source), self.strategy)
        if self.settings.micro_batch_tokens and not self.task.has_tokens:
            raise UserError(
                "micro_batch_tokens counts tokens, and these rows have none. Use per_device_train_batch_size."
            )
        if self.strategy.splits_tokens:
            for task in filter(None, (self.task, self.task.second_model)):
                require_divisible_heads(task.source.config, self.strategy.sequence_size)

    @property
    def source(self) -> ModelSource:
        return self.task.source

    @property
    def second_model(self) -> "Job | None":
        """The job for running the teacher or the reference model, or None if the task has neither model.

        It is a copy of this job, with the same rows and devices.
        """
        if (task := self.task.second_model) is None:
            return None
        settings = second_model_settings(
            self.settings, str(task.settings.model_name_or_path), task.settings.load_in_4bit
        )
        return replace(self, task=task, settings=settings, placement=self.second_placement, loaded=self.loaded.second)

    def collate(self, rows: list[Any]) -> Batch:
        """Turn these rows into the tensors of one micro-batch. Rows are packed only if the model supports that."""
        return cast(Batch, self.task.collator(rows, self.loaded.batch_format))

    @property
    def has_adapter(self) -> bool:
        return bool(self.settings.lora_rank or self.source.adapter)

    @property
    def has_plain_decoder(self) -> bool:
        """Whether the model is a stock one of `PLAIN_DECODERS`. A user's model object may have hooks of its own."""
        return not self.is_model_given and is_plain_decoder(self.source.config)

    @property
    def can_replay_decoding(self) -> bool:
        """Whether a decoding step can run as a CUDA graph, as long as ZeRO-3 gathers nothing during the step."""
        is_whole = not (self.strategy.is_split or self.strategy.splits_tokens)
        return self.world.device.type == "cuda" and is_whole and self.has_plain_decoder

    @property
    def saved_dtype(self) -> torch.dtype:
        """The type in which a full model is saved, under any strategy. An adapter is saved in fp32."""
        return DTYPES[self.settings.precision]

    @property
    def steps_done(self) -> int:
        return self.resumed.step if self.resumed else self.began.step

    @property
    def rows(self) -> Rows:
        """The training rows, or else the validation rows, or else the test rows."""
        return next(iter(self.splits.values()))

    @property
    def splits(self) -> dict[str, Rows]:
        """The splits that have rows, by name."""
        return {name: rows for name in ("train", "validation", "test") if (rows := getattr(self, name)) is not None}

    @property
    def dims(self) -> ParallelDims:
        return self.strategy.dims(self.world.size, self.world.rank)

    @property
    def devices(self) -> list[torch.device]:
        """The devices that this rank computes on. There are several only under model parallelism within one process.

        The first is the rank's current GPU, because the Trainer and NCCL expect the model to start there.
        """
        if not self.strategy.is_in_process:
            return [self.world.device]
        return hardware.visible_gpus()[self.world.local_rank :: self.world.local_size][: self.strategy.group_size]

    @property
    def ranks_share_passes(self) -> bool:
        """Whether a forward pass runs collectives or DeepSpeed's hooks. If so, one rank cannot retry a pass alone."""
        strategy = self.strategy
        return strategy.shards_parameters or strategy.shards_experts or strategy.ranks_per_replica > 1

    @property
    def needs_image_in_each_batch(self) -> bool:
        """Whether every micro-batch must run the vision tower, even a micro-batch without images.

        This is true if running the tower involves a collective: an all-gather of its weights, or a reduction of its
        gradients. A rank that skipped the tower would then make the other ranks hang.
        """
        settings, strategy = self.settings, self.strategy
        is_trained = self.train is not None and not (settings.freeze_vision_tower and settings.freeze_projector)
        awaits_gradients = strategy.uses_deepspeed or (self.world.size > 1 and not settings.ddp_keeps_buckets)
        return bool(self.source.processor) and (strategy.shards_parameters or (is_trained and awaits_gradients))

    @property
    def coalesces(self) -> bool:
        """Whether ZeRO-2 or ZeRO-3 reduces gradients once per optimizer step, instead of once per micro-batch.

        Each rank then keeps unsharded gradients during the step.
        """
        return bool(self.settings.coalesce_grad_reduction) and self.strategy.shards_gradients

    @property
    def prefix_cache_disabled_reason(self) -> str | None:
        """Why the task or the strategy rules out the prefix cache, or None if only the model could."""
        if not self.task.objective.allows_prefix_cache or self.source.processor:
            return "the task needs every token of a row in its micro-batch"
        if self.strategy.splits_tokens:
            return "sequence parallelism splits a micro-batch's tokens over the ranks"
        if self.strategy.has_stages and not self.strategy.is_in_process:
            return "the pipeline engine decides the order of the passes"
        return None

    def capacity(self, device: torch.device) -> int:
        """Return how many bytes the job may use on one of this rank's devices."""
        whole = hardware.memory_bytes(device, self.world.local_size) // self.world.ranks_on_gpu
        return min(whole, self.settings.memory_limit_bytes or whole)

    def with_training_rows(self) -> "Job":
        """Return the job to use for estimating how much memory a training step can need.

        For most tasks, the result is this job itself. A task such as GRPO generates its rows during training, so the
        rows are not known yet. For such a task, the result is a copy of the job whose rows are as long as generation
        allows.
        """
        if self.train is None or not self.task.sampling:
            return self
        rows = self.task.sampling.worst_case_rows(self.train, self.step_order().global_batch_size)
        return replace(self, train=rows, resumed=None)

    def meta_model(self) -> Any:
        return traceable_meta_model(
            self.source.auto_class, self.source.config, trust_remote_code=self.settings.trust_remote_code
        )

    def step_order(self) -> StepOrder:
        settings = self.settings
        assert self.train is not None and settings.global_batch_size
        # A stream makes its own steps. This order then only shows what they are like.
        drops_last = settings.dataloader_drop_last and not self.stream
        order = StepOrder.over(self.train, settings.global_batch_size, settings.shuffle_seed, drops_last)
        order.start, order.repeats = Position(self.began.epoch), settings.value("num_iterations")
        if self.resumed and self.steps_done > self.began.step:
            left_at, run = Position(**self.resumed.state["position"]), self.resumed.state["run"]
            # Further steps on a stored rollout are taken only if the settings that sampled it are unchanged.
            left_at = left_at if run == self.identity else left_at._replace(repeat=0)
            # With other rows or another order, the stored row number is meaningless, so the epoch starts again.
            has_same_rows = run["rows"] == self.identity["rows"] or has_same_raw_rows(self.resumed, self.data, order)
            is_same = has_same_rows and run["row_order_seed"] == order.seed
            order.start = order.settled(left_at) if is_same else Position(left_at.epoch)
        return order

    def step_count(self) -> int:
        """Return the number of steps in the whole run."""
        epochs: float = self.settings.forwarded.get("num_train_epochs", TrainingArguments.num_train_epochs)
        return self.settings.step_limit or math.ceil(epochs * len(self.step_order()))

    def token_budget(self, rows: Rows) -> int:
        """Return the most tokens that a training micro-batch may have. A longer row forms a micro-batch by itself.

        The limit is --micro_batch_tokens, as set by the user or chosen by the planner. If that setting has no value,
        the limit is --per_device_train_batch_size, converted from rows to tokens.
        """
        return self.settings.micro_batch_tokens or self._budget_of(
            "per_device_train_batch_size", sum(self.row_sizes(rows))
        )

    def row_sizes(self, rows: Rows) -> tuple[int, int]:
        """Return the source length and the target length to assume when converting a number of rows to tokens.

        The source length is --max_length if the user gave that flag, and otherwise the longest source in `rows`. The
        target length follows the same rule with --max_target_length.
        """
        source, target = (
            getattr(self.settings, flag) if flag in self.settings.given else None
            for flag in ("max_length", "max_target_length")
        )
        longest_source, longest_target = rows.longest()
        return source or longest_source, target or longest_target

    def evaluation_budget(self, rows: Rows) -> int:
        """Return the most tokens that an evaluation batch may have.

        Unless the user has set the evaluation batch size, the result is at most `micro_batch_tokens`.
        """
        budget = self._budget_of("per_device_eval_batch_size", sum(rows.longest()))
        if self._counts_rows("per_device_eval_batch_size"):
            return budget
        return min(budget, self.settings.micro_batch_tokens or budget)

    @property
    def prompt_budget(self) -> int | None:
        """The most tokens, with padding, that a batch of prompts may have, or None if batches are sized in rows."""
        if self._counts_rows("per_device_eval_batch_size"):
            return None
        return self.settings.per_device_eval_batch_size * USUAL_LENGTH

    def _counts_rows(self, flag: str) -> bool:
        return flag in self.settings.given or not self.task.has_tokens

    def _budget_of(self, flag: str, length: int) -> int:
        """Convert a batch size from rows to tokens, assuming that each sequence has `length` tokens.

        `flag` names the batch size, such as "per_device_train_batch_size". If the user did not set that flag, `length`
        is capped at a typical row length, so that very long rows do not make the batch huge.
        """
        if not self._counts_rows(flag):
            length = min(length, USUAL_LENGTH + min(usual_sizes(self.task)[1], USUAL_LENGTH))
        batch_size: int = getattr(self.settings, flag)
        return batch_size * self.task.sequences_per_row * length

    def most_tokens(self, rows: Rows, training: bool) -> int:
        """Return an upper bound on the tokens in a micro-batch of these rows, in training or in evaluation.

        Rows that exceed the micro-batch's token limit are ignored, because each of them runs by itself.
        """
        budget, index = self.token_budget(rows) if training else self.evaluation_budget(rows), rows.sequences
        tokens = index.sizes.sum(axis=1)
        is_within = tokens <= budget
        largest = self.task.sequences_per_row * int(index.sizes[is_within].max(axis=0, initial=0).sum())
        lengths = np.bincount(index.rows, tokens * is_within)
        total = lengths.sum()
        if training:
            # The weights of the data sources may put a row into a step several times.
            repeats = math.ceil(max(part.passes for part in self.rows.each_source))
            total = np.sort(lengths)[-self.step_order().global_batch_size :].sum() * repeats
        return min(budget, max(1, largest, int(total)))

    def rows_above_budget(self, rows: Rows) -> int:
        """Count the rows that have more tokens than a training micro-batch may have. Each such row runs by itself."""
        index, budget = rows.sequences, self.token_budget(rows)
        if self.task.sequences_per_row > 1:
            return int((index.row_tokens > budget).sum())
        return len(np.unique(index.rows[index.sizes.sum(axis=1) > budget]))

    def rows_ahead(self) -> NDArray[np.int64]:
        """Return the indices of the rows that the job's steps will train on."""
        order, steps = self.step_order(), self.step_count()
        if steps >= len(order):
            return np.arange(len(self.rows))
        return np.unique(np.concatenate(list(islice(order.endless(), steps))))

    def layout(self, token_budget: int, training: bool = True) -> Layout:
        strategy, paths = self.strategy, self.loaded.paths
        return Layout(
            self.dims.data,
            token_budget,
            paths.packs,
            None
            if strategy.shards_gradients and not (self.coalesces and training)
            else _MICRO_BATCH_COST[self.world.device.type],
            least_micro_batches=strategy.least_micro_batches if training else 1,
            stages=strategy.group_size if strategy.is_pipelined and training else 1,
            shares=paths.shares(training),
            caches_prefixes=training and paths.shares(training) and paths.is_on("prefix_cache"),
            isolation_length=paths.isolation_length,
            sequences_per_row=self.task.sequences_per_row,
            tokens_per_value=self.tokens_per_value,
        )

    def shared_token_share(self) -> float:
        """Return the fraction of tokens that is saved if a prefix that several rows share is computed only once.

        The fraction is estimated from the run's first steps.
        """
        layout, sizes = replace(self.layout(self.token_budget(self.rows)), packed=True, shares=True), self.rows.sizes()
        steps = list(islice(self.step_order().endless(), SAMPLED_STEPS))
        saved = sum(saved_tokens(plan_step(self.rows, step, layout)) for step in steps)
        return saved / sum(int(sizes[step].sum()) for step in steps)
