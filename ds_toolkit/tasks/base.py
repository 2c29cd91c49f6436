"""What an engine may ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from ds_toolkit.batching.steps import Batch
from ds_toolkit.checks.comparison import Comparison
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.rows import Rows
from ds_toolkit.distributed.world import World
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.attention.ulysses import SequenceShard
from ds_toolkit.tasks.reference_scores import ReferenceScores

# By fast path: why it is off, or None where it is on.
Obstacles = dict[str, str | None]
# The tokens of a piece of a plain document, of a sequence under --packing, and of a row in a plan without data.
USUAL_LENGTH = 2048
# The length limit of a model without a table of positions. No row that can be read is that long.
NO_LIMIT = 2**30


class Loss(NamedTuple):
    """A micro-batch's loss and metrics, each summed over its items. The logs show their means."""

    total: Tensor
    metrics: Mapping[str, Tensor] = {}
    # For a metric that is a mean over only some of the items, their count.
    counts: Mapping[str, Tensor] = {}


class StepContext(NamedTuple):
    """What a task may ask for before a step, or before an evaluation. All ranks must ask alike."""

    world: World
    # The step is those of the rows that have these indices.
    rows: Rows
    indices: NDArray[np.int64]
    # A context in which the model runs whole, without gradients.
    forward_only: Callable[[], AbstractContextManager[None]]
    # This rank's micro-batches, for such a pass, of the rows with the step's indices in another table.
    batches_of: Callable[[Rows], Iterable[Batch]]


class Task(ABC):
    """A training objective: how rows become batches, their loss, and predictions with their scores."""

    name: ClassVar[str]
    # Whether its predictions are generated text, and not the outputs of one forward pass.
    generates: ClassVar[bool] = False
    generates_by_default: ClassVar[bool] = False
    # Whether evaluation takes the loss from a pass of its own, and not from `score`.
    has_loss_pass: ClassVar[bool] = True
    # The names of the metrics that `compute_loss` returns, which may then choose the best model.
    loss_metrics: ClassVar[tuple[str, ...]] = ()
    # Whether stages and tensor shards can hold its model.
    can_be_split: ClassVar[bool] = True
    # Whether ranks can split a micro-batch's tokens, and this rank's place among them if they do.
    can_split_tokens: ClassVar[bool] = False
    sequence_shard: SequenceShard | None = None
    # In a run with images: whether every batch must pass through the vision tower.
    needs_image_in_each_batch: bool = False
    # Whether reading a row runs the user's code, which may draw random numbers and so must not race with a step.
    reads_through_user_code: ClassVar[bool] = False
    # Whether a training pass may change the model's buffers, as a batch norm's does.
    keeps_state: ClassVar[bool] = False
    # Above 1, every row has so many sequences, and a micro-batch gets all of them or none.
    sequences_per_row: ClassVar[int] = 1
    # Whether its loss compares two passes or two sequences, so that dropout is turned off.
    is_deterministic: ClassVar[bool] = False
    # Forward passes over about a step's tokens that come before each step.
    extra_passes = 0
    usual_learning_rate: ClassVar[float] = 5e-5
    # Whether `collate` can lay rows end to end, and whether it does, which `verify` decides.
    can_pack: ClassVar[bool] = False
    packs: bool = False
    # Whether packed rows may have a prefix in common, which takes a causal model.
    can_share: ClassVar[bool] = False
    # Whether training passes draw random numbers on any rank, which rows with a shared prefix would have in common.
    is_noisy: bool = False
    # The length past which a row changes what the model makes of the others in its batch, if there is one.
    isolation_length: int | None = None
    # Truncation of the tokens counted in `Row.source_size` and `Row.target_size`.
    max_length: int = 0
    max_target_length: int = 0
    # A second model that it reads, as a task of its own: a teacher throughout, or a reference before the first step.
    frozen: "Task | None" = None
    # A context in which this task's model runs, where that is such a second model.
    running: Callable[[], AbstractContextManager[None]]
    # Where it is held against a reference model, that model's log-probabilities.
    references: ReferenceScores | None = None
    # The ranks that run the checks at start-up together. None where this process runs them alone.
    world: World | None = None
    model: Any
    device: Any

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        """Keep the model's source and the settings. A subclass may refine both, and the job then takes them from it."""
        self.source, self.settings = source, settings
        # As `verify` found them. All ranks must find the same.
        self.obstacles: Obstacles = {}
        # A caller's own scores, by name. Each takes the predictions as users get them, and the rows' targets.
        self.custom_metrics: Mapping[str, Callable[[Any, Any], Any]] = {}

    @property
    def usual_length(self) -> int:
        """The length of a sequence where no row sets it: --max_length if that is given."""
        return self.settings.max_length or min(self.max_length, USUAL_LENGTH)

    @property
    def score_names(self) -> tuple[str, ...]:
        """The names that `score` can return besides the loss, the most telling first."""
        return ()

    @abstractmethod
    def collate(self, rows: list[Any]) -> Batch:
        """Make a micro-batch of these rows.

        No rows make a batch of weight zero, with which an idle rank keeps up with the collectives.
        """

    @property
    def comparison(self) -> Comparison:
        """How `verify` and `verify_lengths` compare two passes."""
        return Comparison(self.settings, self.world)

    def verify(self, model: Any, device: Any) -> None:
        """Take the placed model, on every rank. A subclass tests its fast paths here, and keeps the exact ones."""
        self.model, self.device = model, device

    def verify_lengths(self, longest: int, tokens: int) -> None:  # noqa: B027 (optional)
        """Check the verified model on rows of this length, and on micro-batches of this many tokens."""

    def draws_noise(self) -> bool:
        """Whether a training pass draws random numbers on this rank, as far as that matters to the task."""
        return False

    def shares(self, training: bool) -> bool:
        """Whether `collate` computes once what the scheduler marks as shared."""
        return False

    def unreached_parameters(self, model: nn.Module) -> list[nn.Parameter]:
        """The parameters that are known to get no gradient from any row."""
        return []

    def step_terms(self, context: StepContext) -> Batch:
        """What each micro-batch of a step, or of an evaluation, must know about all its rows."""
        return {}

    def prepare_step(self, batches: list[Batch], context: StepContext) -> list[Batch]:
        """Look at a whole step before it runs, on every rank. A loss that spans rows needs this."""
        terms = self.step_terms(context)
        return [batch | terms for batch in batches]

    def fullest_rows(self, rows: Rows, count: int) -> Rows:
        """The rows themselves. A task that samples gives about so many that are as long as samples can make them."""
        return rows

    def scored_rows(self, rows: Rows) -> list[Rows]:
        """The tables whose sequences the model reads for these rows: they themselves, and any made from them."""
        return [rows]

    def sequence_scores(self, batch: Batch) -> Tensor:
        """What `references` keeps of each row in a batch, by this task's model."""
        raise NotImplementedError

    def collate_plain(self, rows: list[Any]) -> Batch:
        """Make a batch for `plain_loss`."""
        return self.collate(rows)

    def plain_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        """The loss with which the model is checked. It needs no pairs, no second model and no whole step."""
        return self.compute_loss(caller, batch, training=training)

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """The metrics that follow from the means of those of `compute_loss`."""
        return {}

    @abstractmethod
    def compute_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        """Run the forward pass through `caller`, which is the verified model or the engine around it."""

    @abstractmethod
    def predict(self, rows: list[Any], *, synced_gpus: bool, beams: int | None = None) -> list[Any]:
        """Predict for each row.

        With `synced_gpus`, every rank runs as many forward passes as the slowest, even given no rows.
        """

    def longest_independent_prompt(self, new_tokens: int | None = None) -> int:
        """The most tokens that a prompt may have without changing the predictions for shorter ones in its batch."""
        return NO_LIMIT

    def score(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        """Score the predictions of those rows that have an answer."""
        return {}

    def custom_scores(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        """The scores of `custom_metrics`, on those rows that have a target."""
        targets = map(self.target_of, rows.take(range(len(rows)))) if self.custom_metrics else ()
        known = [
            (self.present(predictions[at])["prediction"], each) for at, each in enumerate(targets) if each is not None
        ]
        columns = [list(column) for column in zip(*known, strict=True)]
        return {name: float(metric(*columns)) for name, metric in self.custom_metrics.items() if known}

    def target_of(self, row: Any) -> Any:
        """A row's answer in the form of its prediction, or None."""
        return row["reference"]

    def present(self, prediction: Any) -> dict[str, Any]:
        """A prediction as users get it, under `prediction` and perhaps other names."""
        return {"prediction": prediction}

    def fast_paths(self) -> Obstacles:
        """The task's fast paths as the passes so far have taken them, for the run's record."""
        return self.obstacles

    def facts(self) -> dict[str, str]:
        """Lines for the run's header."""
        return {}
