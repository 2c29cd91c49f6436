"""Defines `Task`, the base class of all training tasks.

A task combines an encoder (records to tokens), a collator (rows to a batch), an objective (a batch to a loss) and a
predictor (rows to predictions and scores).
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Self

from ds_toolkit.batching.batches import B
from ds_toolkit.batching.collate import Collator
from ds_toolkit.compat.transformers.mixers import mixers_of
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Rows
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.rl.sampling import RewardedSampling, Sampling
from ds_toolkit.tasks.parts.generator import TextGenerator
from ds_toolkit.tasks.parts.objective import Objective
from ds_toolkit.tasks.parts.predictor import BasePredictor
from ds_toolkit.tokenize.encoder import Encoder

# The user's metric functions, by name. Each function takes the predictions as users see them, and the rows' targets.
CustomMetrics = Mapping[str, Callable[[Any, Any], Any]]


@dataclass(frozen=True, eq=False)
class Task(Generic[B]):
    """The base class of training tasks. It holds a task's encoder, collator, objective and predictor.

    `B` is the type of the task's micro-batches. A subclass describes itself by overriding the class variables, and
    creates the four parts in `build`.
    """

    encoder: Encoder
    collator: Collator[B]
    objective: Objective[B]
    predictor: BasePredictor
    # A frozen second model, described by a separate task. A teacher runs in every step. A reference model runs only
    # before the first step.
    teacher: "Task | None" = None
    reference: "Task | None" = None
    # Set only for a task that trains on the model's own samples, as GRPO does.
    sampling: Sampling | None = None
    custom_metrics: CustomMetrics = field(default_factory=dict)

    name: ClassVar[str]
    # What the model outputs.
    head: ClassVar[Head]
    flags_class: ClassVar[type[TaskFlags]] = TaskFlags
    usual_learning_rate: ClassVar[float] = 5e-5
    # The names of the loss's metrics, which --metric_for_best_model may then name.
    loss_metrics: ClassVar[tuple[str, ...]] = ()
    # Whether evaluation computes the loss in a separate pass. Otherwise the predictor's `score` returns the loss.
    has_loss_pass: ClassVar[bool] = True
    # Whether evaluation scores generated text unless --predict_with_generate is false.
    generates_by_default: ClassVar[bool] = False
    # How many sequences each row has. They always go into the same micro-batch.
    sequences_per_row: ClassVar[int] = 1
    # Whether the loss compares two passes or two sequences, so that dropout must be off.
    is_deterministic: ClassVar[bool] = False
    # Whether the model is a decoder and the collator a `DecoderCollator`. Rows can then share their prefixes, and ranks
    # can split a micro-batch's tokens.
    is_causal: ClassVar[bool] = False
    # Whether the model is a reward model: a decoder that gives each sequence one score, at the sequence's last token.
    trains_reward_model: ClassVar[bool] = False
    # Whether the collator can pack rows.
    can_pack: ClassVar[bool] = False
    # Whether pipeline stages and tensor parallelism can split the model.
    can_be_split: ClassVar[bool] = True
    # Whether the encoder honours --long_rows split, and whether it takes rows with images.
    splits_rows: ClassVar[bool] = False
    takes_images: ClassVar[bool] = False
    # False for a plain module, whose rows are the user's own tensors.
    has_tokens: ClassVar[bool] = True
    # For a task from outside the package: a checksum of its file, so that an edit invalidates the caches.
    checksum: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        """Make every subclass a frozen dataclass too.

        Otherwise only the inherited fields would be read-only, and an instance attribute could hide a class variable.
        """
        super().__init_subclass__()
        dataclass(frozen=True, eq=False)(cls)

    @classmethod
    def recognises(cls, source: ModelSource, settings: Settings, splits: Mapping[str, Source]) -> bool:
        """Whether the model, the flags and the rows of each split call for this built-in task, without --task."""
        return False

    @classmethod
    def build(cls, source: ModelSource, settings: Settings, training: Source | None) -> Self:
        """Create the task and its parts for the model that `source` describes.

        `training` is the raw training data, if there is any. A classifier, for example, reads its classes from it.
        """
        raise NotImplementedError

    @property
    def source(self) -> ModelSource:
        """The description of the model to load, with the output head and the config that this task needs."""
        return self.encoder.source

    @property
    def settings(self) -> Settings:
        """The run's settings, with this task's defaults filled in."""
        return self.encoder.settings

    def with_source(self, source: ModelSource) -> Self:
        """Return a copy of the task that loads its model from another `source`, such as a quantised version."""
        encoder = copy.copy(self.encoder)
        encoder.source = source
        return replace(self, encoder=encoder)

    @property
    def second_model(self) -> "Task | None":
        return self.teacher or self.reference

    @property
    def rewarded(self) -> RewardedSampling | None:
        """The task's `sampling`, if reward functions judge the samples."""
        return self.sampling if isinstance(self.sampling, RewardedSampling) else None

    @property
    def generates(self) -> bool:
        """Whether predictions are generated text, and not the outputs of one forward pass."""
        return self.head.generates

    @property
    def generator(self) -> TextGenerator:
        """The task's predictor, typed as a `TextGenerator`. Use it only if the task generates text."""
        assert isinstance(self.predictor, TextGenerator)
        return self.predictor

    @property
    def score_names(self) -> tuple[str, ...]:
        """The names of the metrics that evaluation reports besides the loss, with the most important metric first."""
        return self.rewarded.score_names if self.rewarded else self.predictor.score_names

    def score(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        """Return the predictor's built-in metrics for these predictions, together with the user's custom metrics.

        The custom metrics see only the rows that have a target.
        """
        scores = self.predictor.score(predictions, rows)
        if self.custom_metrics:
            pairs = zip(predictions, map(self.encoder.target_of, rows.take(range(len(rows)))), strict=True)
            known = [(self.predictor.present(found)["prediction"], true) for found, true in pairs if true is not None]
            columns = [list(column) for column in zip(*known, strict=True)]
            scores |= {name: float(metric(*columns)) for name, metric in self.custom_metrics.items() if known}
        return scores

    def packing_disabled_reason(self, model: Any) -> str | None:
        """Return why the collator cannot pack rows for this kind of model, although the task `can_pack`, or None."""
        if (self.settings.sequence_parallel or 1) > 1 and mixers_of(model):
            return "some layer other than attention looks at earlier tokens"
        return "its eager attention cannot be run row by row" if self.settings.attn_implementation == "eager" else None

    def token_cache_key(self) -> object:
        return self.name, self.checksum, self.encoder.identity()

    def facts(self) -> dict[str, str]:
        """Return the task's entries in the summary that is printed before training, as a map from label to text."""
        return self.encoder.facts() | self.objective.facts() | (self.sampling.facts() if self.sampling else {})
