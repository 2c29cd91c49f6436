"""The code that DPO, KTO, ORPO and SimPO share. Each of their losses is a function of answers' log-probabilities."""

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
from ds_toolkit.tasks.parts.balancing import with_balancing, with_config_coefficient, without_router_loss
from ds_toolkit.tasks.parts.generator import DecoderFlags, TextGenerator
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective, StepContext
from ds_toolkit.tasks.parts.reference_scores import ReferenceScores
from ds_toolkit.tasks.task import Task
from ds_toolkit.tokenize.decoder import DecoderEncoder
from ds_toolkit.tokenize.encoder import Encoder
from ds_toolkit.tokenize.pairs import PairEncoder

REWARD_METRICS = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")
# A difference below this fraction of the log-probabilities is rounding error, as when the model equals the reference.
_TIE = 1e-6


class PreferenceFlags(DecoderFlags):
    """The flags that DPO, KTO, ORPO and SimPO all take."""

    accepts: ClassVar[tuple[str, ...]] = (*DecoderFlags.accepts, "router_aux_loss_coef")

    beta: float = flag(
        0.1, "the scale of the implicit rewards; orpo: the weight of the odds-ratio term", CHECKED | TRACE, at_least=0
    )


class ReferenceFlags(PreferenceFlags):
    """The flags of DPO and KTO, the preference tasks that need a reference model."""

    reference_model: str | None = flag(
        None, "the reference model (default: the model that training starts from)", CHECKED | PATH
    )


class PreferenceBatch(AnswerBatch):
    """A micro-batch for a preference loss. Each row has one answer (KTO), or a chosen and a rejected answer.

    Each answer with its prompt is one sequence. `owners` gives, for each target token, the index of its sequence. ORPO
    also trains on prompt tokens, which belong to no answer. In a batch of n sequences, those tokens have the index n.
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


def _learns_prompt(encoder: Encoder) -> bool:
    """Whether the loss also needs the log-probabilities of the chosen answer's prompt, as ORPO's does."""
    return isinstance(encoder, PairEncoder) and encoder.learns_prompt


@dataclass(frozen=True)
class PreferenceCollator:
    """Builds a preference task's micro-batch, in which each answer with its prompt is one sequence for the decoder."""

    decoder: DecoderCollator
    answers_per_row: int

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
        is_all_learnt = _learns_prompt(self.decoder.encoder) and is_chosen and set(sequence["labels"]) != {IGNORED}
        return [*sequence["input_ids"][1:], IGNORED] if is_all_learnt else next_tokens(sequence)


class Scores(NamedTuple):
    """The log-probabilities of a micro-batch's answers, under the trained model and under the reference model."""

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
        """Each answer's log-probability under the trained model, minus that under the reference model."""
        return self.sums - self.reference

    def is_positive(self, gaps: Tensor) -> Tensor:
        """Return, for each row, whether its value in `gaps` is above zero by more than rounding error.

        A gap is a difference of log-probabilities, such as the chosen answer's log-ratio minus the rejected answer's.
        """
        return gaps > _TIE * self.reference.abs().sum(dim=1)


def reward_metrics(rewards: Tensor, is_right: Tensor | None = None) -> dict[str, Tensor]:
    """Return each pair's chosen reward, rejected reward, margin and accuracy, under the names in `REWARD_METRICS`.

    `rewards` is (rows, 2), with the chosen reward first. By default, a pair's accuracy is whether its chosen reward is
    higher. If the boolean tensor `is_right` is given, it is used as the accuracy instead.
    """
    chosen, rejected = rewards.detach().unbind(dim=1)
    figures = (chosen, rejected, chosen - rejected, chosen > rejected if is_right is None else is_right)
    return dict(zip(REWARD_METRICS, figures, strict=True))


def summed(losses: Tensor, metrics: dict[str, Tensor], is_real: Tensor) -> Loss:
    """Sum the per-row losses and metrics into a `Loss`, over the rows for which `is_real` is true.

    The other rows are dummies, whose values may be anything, even NaN.
    """
    totals = {name: values.where(is_real, 0).sum() for name, values in metrics.items()}
    return Loss(losses.where(is_real, 0).sum().float(), totals)


def pairs_per_token(context: StepContext, column: str, skipped: int = 0) -> float:
    """Return the factor that makes a supervised loss on the chosen answers a mean over tokens, and not over pairs.

    The trainer divides a step's loss by the step's number of preference pairs. So the factor is the number of pairs,
    divided by the number of chosen tokens.

    `column` names the dataset column that has each pair's token counts, with the chosen count first. `skipped` is how
    many tokens of each chosen sequence have no loss.
    """
    rows = context.rows.table.select_columns(["items", column])[context.indices.tolist()]
    counts = [sizes[0] - skipped for sizes, items in zip(rows[column], rows["items"], strict=True) if items]
    return len(counts) / max(1, sum(counts))


class PreferenceObjective(Objective[PreferenceBatch]):
    """The base class of preference losses. It computes the log-probabilities of a batch's answers, as `Scores`.

    A subclass implements `loss_of`, which turns those log-probabilities into the loss.
    """

    # For a loss that needs a reference model: how many answers each row has.
    reference_answers = 0

    def __init__(self, encoder: DecoderEncoder) -> None:
        self.encoder, self.settings, self.beta = encoder, encoder.settings, PreferenceFlags.of(encoder.settings).beta
        self.references = ReferenceScores(self.reference_answers) if self.reference_answers else None
        self.allows_prefix_cache = not _learns_prompt(encoder)

    @abstractmethod
    def loss_of(self, scores: Scores, batch: PreferenceBatch) -> Loss:
        """Compute a micro-batch's loss and metrics from its answers' log-probabilities.

        Return them summed over the rows, without the dummy rows that `scores.is_real` marks as false.
        """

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
    """Run the model, and return a vector with the summed log-probability of each answer in the batch.

    The vector has one extra entry at its end: the sum over the target tokens outside all answers, such as ORPO's prompt
    tokens. The sums are in fp64, because the losses depend on small differences between them.
    """
    logs = model.log_probabilities(engine, batch, model.supervision(batch)).double()
    tokens, owners = logs.index_select(0, batch["picks"].to(model.device)), batch["owners"].to(model.device)
    return model.over_all_tokens(batch, tokens.new_zeros(batch["lengths"].numel() + 1).index_add(0, owners, tokens))


class PreferenceTask(Task[PreferenceBatch]):
    """The base class of the tasks that train a decoder to prefer some answers to others.

    A subclass chooses its loss by setting `objective_class`.
    """

    head = Head.CAUSAL_LM
    is_causal = can_pack = is_deterministic = True
    sequences_per_row = 2
    usual_learning_rate = 1e-6
    loss_metrics: ClassVar[tuple[str, ...]] = REWARD_METRICS
    objective_class: ClassVar[type[PreferenceObjective]]
    encoder_class: ClassVar[Callable[..., DecoderEncoder]] = PairEncoder

    @classmethod
    def build(cls, source: ModelSource, settings: Settings, training: Source | None) -> Self:
        flags, reference = ReferenceFlags.of(settings), None
        if flags.beta == 0:
            raise UserError(f"--beta is 0, at which {cls.name} learns no preference. Give a number above 0.")
        settings = with_config_coefficient(settings, source)
        encoder = cls.encoder_class(without_router_loss(source), settings)
        if name := flags.reference_model:
            reference_settings = second_model_settings(encoder.settings, name, load_in_4bit=settings.load_in_4bit)
            reference = cls.build(
                open_second_model(reference_settings, source, "reference_model"), reference_settings, None
            )
            encoder.max_length = min(encoder.max_length, reference.encoder.max_length)
        collator = PreferenceCollator(DecoderCollator(encoder), cls.sequences_per_row)
        objective = with_balancing(cls.objective_class(encoder), encoder)
        return cls(encoder, collator, objective, TextGenerator(encoder), reference=reference)
