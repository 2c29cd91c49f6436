"""Define `RankModel`, which holds one rank's model with its engine, its optimizer and its optional kernels.

Training steps, evaluation and saving all use a `RankModel`, so that none of them depends on the Trainer.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from ds_toolkit.batching.batches import TokenBatch
from ds_toolkit.checks.startup import describe_fast_paths
from ds_toolkit.compat.deepspeed.zero3 import outside_training
from ds_toolkit.models.inspect.blocks import blocks_of
from ds_toolkit.ops.attention.prefix_cache import temporary_prefix_cache
from ds_toolkit.parallel.relay import relay
from ds_toolkit.parallel.stage import Stage
from ds_toolkit.tasks.parts.cross_entropy import run_prefixes
from ds_toolkit.train.engine.kernels import NO_BLOCKS, Kernels, without_cudnn_attention
from ds_toolkit.train.engine.state import RankState
from ds_toolkit.train.job import Job

# "passes" are a step's forward and backward passes, and "evaluation" includes sampling.
Phase = Literal["start", "trial", "passes", "optimizer", "between steps", "evaluation"]


@dataclass(eq=False)
class RankModel:
    """One rank's model, with its wrapper (a DeepSpeed engine or DDP), its optimizer and the run's `Job`."""

    # It is replaced when a later `Model.fit` call brings other rows, and when recovery shrinks the micro-batches.
    job: Job
    # The Hugging Face model, or the user's own module, without any wrapper.
    network: Any
    # What the Trainer is given: the network, or in a pipeline the `PipelineModule` around this rank's stage.
    module: Any
    stage: Stage | None = None
    # The process group of this replica's pipeline stages. It is needed only if `module` is not a `PipelineModule`.
    stage_group: Any = None
    # The trainer sets the next three fields. The engine is the module in its wrapper, if any: DeepSpeed's or DDP.
    # A teacher or a reference model has no engine and no optimizer.
    engine: Any = None
    optimizer: Any = None
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    # What the run is doing with the model. After an out-of-memory error, the phase decides which settings are changed.
    phase: Phase = "start"
    kernels: Kernels = field(default_factory=Kernels)

    def whole_network(self) -> AbstractContextManager[None]:
        """Return a context in which `network` lists all of the model's parameters, even in a pipeline.

        The parameters of other pipeline stages are meta tensors.
        """
        return self.stage.outlined() if self.stage else nullcontext()

    def state(self) -> RankState:
        return RankState(self.network, self.optimizer, self.job.strategy)

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        """Set `phase`, which says what the run is doing with the model, for the duration of the `with` block.

        If an exception is raised, the phase stays set, so that the exception's handler can read it.
        """
        earlier, self.phase = self.phase, phase
        yield
        self.phase = earlier

    @contextmanager
    def forward_only(self) -> Iterator[None]:
        """Return a context for calling the model without gradients, under any strategy.

        In a pipeline, every stage must make the same call, and every stage gets the whole model's output.
        """
        with torch.no_grad(), ExitStack() as context:
            if self.engine is not None:
                context.enter_context(outside_training(self.engine))
            if self.stage:
                group = self.module.mpu().get_pipe_parallel_group() if self.stage_group is None else self.stage_group
                context.enter_context(relay(self.stage, self.job.dims.pipeline_group, group, self.job.world.device))
            yield

    @contextmanager
    def inferring(self) -> Iterator[None]:
        """Return a context for evaluating or generating: in eval mode, under autocast and without gradients."""
        self.module.eval()
        with self.autocast(), self.forward_only(), without_cudnn_attention(), self.kernels.tiled():
            yield

    @contextmanager
    def with_prefixes_cached(self, prefixes: TokenBatch | None) -> Iterator[None]:
        """Fill the prefix cache with these prefixes, if there are any, for the `with` block. All ranks call this."""
        if prefixes is None:
            yield
            return
        with temporary_prefix_cache(self.network):
            with self.inferring():
                run_prefixes(self.job.loaded, self.network, prefixes, "fill")
            yield

    def fast_paths(self) -> dict[str, str | None]:
        """Map the name of each optimisation, such as packing, to the reason why it is off, or to None if it is on."""
        gathering = None if blocks_of(self.network) else NO_BLOCKS
        if not self.job.strategy.shards_parameters:
            gathering = "only ZeRO-3 gathers parameters"
        coalescing = None if self.job.coalesces else "it was not asked for, and no plan shows both room and a gain"
        if not self.job.strategy.shards_gradients:
            coalescing = "only ZeRO-2 and ZeRO-3 would exchange gradients for each micro-batch"
        engine = {"block_gather": gathering, "coalesced_reduction": coalescing}
        return describe_fast_paths(self.job.task, self.job.loaded) | self.kernels.disabled_reasons | engine
