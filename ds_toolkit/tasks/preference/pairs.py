"""The parts of the tasks whose loss is a function of whole answers' log-probabilities: DPO, KTO, ORPO and SimPO."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, NotRequired, Self

import numpy as np
import torch
from torch import Tensor, nn

from ds_toolkit.batching.batches import AnswerBatch, BatchFormat
from ds_toolkit.batching.collate import DecoderCollator, next_tokens
from ds_toolkit.config.facts import CHECKED, PATH, TRACE, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import IGNORED
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.load.second_model import open_second_model, second_model_settings
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.parts.balancing import without_router_loss
from ds_toolkit.tasks.parts.flags import DecoderFlags
from ds_toolkit.tasks.parts.generator import TextGenerator
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective, StepContext
from ds_toolkit.tasks.parts.reference_scores import ReferenceScores
from ds_toolkit.tasks.task import Task
from ds_toolkit.tokenize.decoder import DecoderEncoder
from ds_toolkit.tokenize.pairs import PairEncoder

REWARD_METRICS = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")
# A difference below this share of the log-probabilities is rounding error, as when the model equals the reference.
_TIE = 1e-6


class PreferenceFlags(DecoderFlags):
    """The flags of every preference task."""

    beta: float = flag(
        0.1, "the scale of the implicit rewards; orpo: the weight of the odds-ratio term", CHECKED | TRACE, at_least=0
    )


class ReferenceFlags(PreferenceFlags):
    """The flags of the preference tasks that need a reference model."""

    reference_model: str | None = flag(
        None, "the reference model (default: the model that training starts from)", CHECKED | PATH
    )


class PreferenceBatch(AnswerBatch):
    """A batch of rows that each have one answer, or a chosen and a rejected one.

    `owners` gives each target token the number of its sequence. A target token that is not part of an answer gets the
    number that follows the last sequence's.
    """

    # (rows, answers): each answer's count of tokens. It is 0 in a row that only fills the batch.
    lengths: Tensor
    # For each row, the key of the reference model's scores. A row that only fills the batch has None.
    checksums: list[int | None]
    # (rows,), for KTO.
    is_desirable: Tensor
    # From `step_terms`: the factor of a supervised loss (see `pairs_per_token`), and KTO's estimate of the KL.
    per_token: NotRequired[float]
    kl: NotRequired[Tensor]


@dataclass(frozen=True)
class PreferenceCollator:
    """Lays out each row's answers as sequences of a decoder."""

    decoder: DecoderCollator
    answers_per_row: int
    # Whether the loss also needs the log-probabilities of the chosen answer's prompt, as ORPO's does.
    learns_prompt: bool

    def __call__(self, rows: list[Row], form: BatchFormat) -> PreferenceBatch:
        count = self.answers_per_row
        sequences = self.decoder.sequences_of(rows, form, count)
        labels = np.concatenate([self._labels(row, index % count == 0) for index, row in enumerate(sequences)])
        owners = np.repeat(np.arange(len(sequences)), [row["source_size"] for row in sequences])
        owners[np.concatenate([*map(next_tokens, sequences)]) == IGNORED] = len(sequences)
        return PreferenceBatch(
            **self.decoder.answers(sequences, form, labels, owners),
            lengths=torch.tensor(np.bincount(owners, minlength=len(sequences) + 1)[:-1]).view(-1, count),
            checksums=[row.get("checksum") for row in sequences[::count]],
            is_desirable=torch.tensor([bool(row.get("score")) for row in sequences[::count]]),
        )

    def _labels(self, sequence: Row, is_chosen: bool) -> list[int]:
        is_all_learnt = self.learns_prompt and is_chosen and set(sequence["labels"]) != {IGNORED}
        return [*sequence["input_ids"][1:], IGNORED] if is_all_learnt else next_tokens(sequence)


class Scores(NamedTuple):
    """The model's log-probabilities of a micro-batch's answers."""

    # (rows, answers): each answer's summed log-probability, its count of tokens (at least 1), and its summed
    # log-probability under the reference model (0 without one).
    sums: Tensor
    lengths: Tensor
    reference: Tensor
    # (rows,): false for a row that only fills the batch.
    is_real: Tensor
    # The summed log-probability of the learnt tokens outside the answers.
    prompts: Tensor

    @property
    def ratios(self) -> Tensor:
        """The log-ratio of each answer's probability under the model to that under the reference."""
        return self.sums - self.reference

    def is_positive(self, gaps: Tensor) -> Tensor:
        """Whether each row's difference of log-probabilities is above zero by more than rounding error."""
        return gaps > _TIE * self.reference.abs().sum(dim=1)


def reward_metrics(rewards: Tensor, is_right: Tensor | None = None) -> dict[str, Tensor]:
    """Return `REWARD_METRICS` for each pair, from rewards of shape (rows, 2)."""
    chosen, rejected = rewards.detach().unbind(dim=1)
    figures = (chosen, rejected, chosen - rejected, chosen > rejected if is_right is None else is_right)
    return dict(zip(REWARD_METRICS, figures, strict=True))


def summed(losses: Tensor, metrics: dict[str, Tensor], is_real: Tensor) -> Loss:
    """Add up the losses and metrics of the real rows. The values of the other rows may be anything, even NaN."""
    totals = {name: values.where(is_real, 0).sum() for name, values in metrics.items()}
    return Loss(losses.where(is_real, 0).sum().float(), totals)


def pairs_per_token(context: StepContext, column: str, skipped: int = 0) -> float:
    """Return the step's number of pairs, divided by its number of tokens on the chosen side.

    The engine divides a step's loss by the number of pairs, so this factor turns a sum over the chosen tokens into
    their mean. A pair's number of chosen tokens is the first entry of its `column`, minus `skipped`.
    """
    rows = context.rows.table.select_columns(["items", column])[context.indices.tolist()]
    counts = [sizes[0] - skipped for sizes, items in zip(rows[column], rows["items"], strict=True) if items]
    return len(counts) / max(1, sum(counts))


class PreferenceObjective(Objective[PreferenceBatch]):
    """Computes the `Scores` of a batch. A subclass gives the loss as a function of them, in `loss_of`."""

    # For a loss that needs a reference model: how many answers each row has.
    reference_answers = 0

    def __init__(self, encoder: DecoderEncoder) -> None:
        self.encoder, self.settings, self.beta = encoder, encoder.settings, PreferenceFlags.of(encoder.settings).beta
        self.references = ReferenceScores(self.reference_answers) if self.reference_answers else None

    @abstractmethod
    def loss_of(self, scores: Scores, batch: PreferenceBatch) -> Loss:
        """Return the loss and the metrics of a micro-batch, summed over its real rows."""

    def loss(self, model: LoadedModel, engine: nn.Module, batch: PreferenceBatch, *, training: bool) -> Loss:
        return self.loss_of(self.scores(model, engine, batch), batch)

    def scores(self, model: LoadedModel, engine: nn.Module, batch: PreferenceBatch) -> Scores:
        sums, lengths = _summed_logs(model, engine, batch), batch["lengths"].to(model.device)
        if self.references is None:
            reference = torch.zeros_like(lengths, dtype=torch.float64)
        else:
            reference = torch.tensor(self.references.of(batch["checksums"])).to(model.device, non_blocking=True)
        return Scores(sums[:-1].view_as(lengths), lengths.clamp(min=1), reference, lengths.amin(dim=1) > 0, sums[-1])

    def outputs(self, model: LoadedModel, engine: nn.Module, batch: PreferenceBatch) -> Tensor:
        return _summed_logs(model, engine, batch)[:-1].view_as(batch["lengths"])

    def traced_terms(self, batch: PreferenceBatch) -> dict[str, object]:
        return {"per_token": 1.0, "kl": torch.zeros((), dtype=torch.float64)}

    def facts(self) -> dict[str, str]:
        reference = ReferenceFlags.of(self.settings).reference_model or "the starting model"
        against = f", against {reference}" if self.references else ""
        return {"objective": f"beta {self.beta:g}, without dropout{against}"}


def _summed_logs(model: LoadedModel, engine: nn.Module, batch: PreferenceBatch) -> Tensor:
    """Return the summed log-probability of each answer, followed by one sum for all target tokens outside the answers.

    The sums are in fp64, since the losses depend on small differences between them.
    """
    logs = model.log_probabilities(engine, batch, model.supervision(batch)).double()
    tokens, owners = logs.index_select(0, batch["picks"].to(model.device)), batch["owners"].to(model.device)
    return model.over_all_tokens(batch, tokens.new_zeros(batch["lengths"].numel() + 1).index_add(0, owners, tokens))


class PreferenceTask(Task[PreferenceBatch]):
    """Trains a decoder to make some answers likelier than others. A subclass names its `objective_class`."""

    head = Head.CAUSAL_LM
    is_causal = can_pack = is_deterministic = True
    sequences_per_row = 2
    usual_learning_rate = 1e-6
    loss_metrics: ClassVar[tuple[str, ...]] = REWARD_METRICS
    objective_class: ClassVar[type[PreferenceObjective]]
    encoder_class: ClassVar[Callable[..., DecoderEncoder]] = PairEncoder
    learns_prompt: ClassVar[bool] = False

    @classmethod
    def build(cls, source: ModelSource, settings: Settings, training: Source | None) -> Self:
        flags, reference = ReferenceFlags.of(settings), None
        if flags.beta == 0:
            raise UserError(f"--beta is 0, at which {cls.name} learns no preference. Give a number above 0.")
        encoder = cls.encoder_class(without_router_loss(source, cls.name), settings)
        if name := flags.reference_model:
            frozen = second_model_settings(encoder.settings, name, load_in_4bit=settings.load_in_4bit)
            reference = cls.build(open_second_model(frozen, source, "reference_model"), frozen, None)
            encoder.max_length = min(encoder.max_length, reference.encoder.max_length)
        collator = PreferenceCollator(DecoderCollator(encoder), cls.sequences_per_row, cls.learns_prompt)
        return cls(encoder, collator, cls.objective_class(encoder), TextGenerator(encoder), reference=reference)
