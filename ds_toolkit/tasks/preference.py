"""What the tasks share whose loss is a function of whole answers' log-probabilities."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ds_toolkit.batching.steps import Batch
from ds_toolkit.config.facts import CHECKED, PATH, TRACE, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.examples import IGNORED, Example, Preference, RowSchema, as_prompt
from ds_toolkit.data.fields import Fields, by_plain_name
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row
from ds_toolkit.data.schemas.generative import has_sides
from ds_toolkit.data.schemas.preferences import pair_shape
from ds_toolkit.data.sequences import branches_of
from ds_toolkit.errors import UserError
from ds_toolkit.models.load.second_model import frozen_settings, open_second_model
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.loss.log_probabilities import log_probabilities
from ds_toolkit.tasks.base import Loss, StepContext
from ds_toolkit.tasks.causal_lm import CausalLM, DecoderFlags, learnt_here, next_tokens
from ds_toolkit.tasks.reference_scores import ReferenceScores
from ds_toolkit.tokenize.pairs import answers_in, judged_row, show_pair, why_alike

REWARD_METRICS = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")
# A difference below this share of the log-probabilities is rounding, as where the model still is the reference.
_TIE = 1e-6


class Scores(NamedTuple):
    """A micro-batch's answers by the model, as (row, answer)."""

    # Each answer's log-probability, and its count of tokens, which is at least 1.
    sums: Tensor
    lengths: Tensor
    # By the reference model, or zero.
    reference: Tensor
    # The summed log-probability of any other tokens that `targets_of` asks for.
    others: Tensor

    @property
    def ratios(self) -> Tensor:
        return self.sums - self.reference

    def is_positive(self, gaps: Tensor) -> Tensor:
        """Whether each row's difference of log-probabilities is above zero by more than rounding."""
        return gaps > _TIE * self.reference.abs().sum(dim=1)


def reward_metrics(rewards: Tensor, is_right: Tensor | None = None) -> dict[str, Tensor]:
    """For each pair, the metrics of its two rewards."""
    chosen, rejected = rewards.detach().unbind(dim=1)
    figures = (chosen, rejected, chosen - rejected, chosen > rejected if is_right is None else is_right)
    return dict(zip(REWARD_METRICS, figures, strict=True))


def summed(losses: Tensor, metrics: dict[str, Tensor], weights: Tensor) -> Loss:
    """Add up each row's loss and metrics. Rows of weight zero are stand-ins, whatever their values."""
    totals = {name: values.where(weights > 0, 0).sum() for name, values in metrics.items()}
    return Loss(losses.where(weights > 0, 0).sum().float(), totals)


class PreferenceFlags(DecoderFlags):
    beta: float = flag(
        0.1, "the scale of the implicit rewards; orpo: the weight of the odds-ratio term", CHECKED | TRACE, at_least=0
    )


class ReferenceFlags(PreferenceFlags):
    reference_model: str | None = flag(
        None, "the reference model (default: the model that training starts from)", CHECKED | PATH
    )


class PreferenceTask(CausalLM):
    """Trains a decoder to make some answers likelier than others. A subclass gives the `objective`."""

    sequences_per_row = 2
    is_deterministic = True
    splits_rows = teaches_turns = False
    usual_learning_rate = 1e-6
    loss_metrics: ClassVar[tuple[str, ...]] = REWARD_METRICS
    flags_class: ClassVar[type[TaskFlags]] = PreferenceFlags

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        self.beta = PreferenceFlags.of(settings).beta
        if self.beta == 0:
            raise UserError(f"--beta is 0, at which {self.name} learns no preference. Give a number above 0.")
        super().__init__(source, settings)
        if issubclass(self.flags_class, ReferenceFlags):
            self.references = ReferenceScores(self.sequences_per_row)
        if name := ReferenceFlags.of(settings).reference_model:
            frozen = frozen_settings(self.settings, name, load_in_4bit=settings.load_in_4bit)
            self.frozen = type(self)(open_second_model(frozen, source, "reference_model"), frozen)
            self.limit_rows_to(self.frozen.max_length)

    @abstractmethod
    def objective(self, scores: Scores, batch: Batch) -> Loss:
        """The loss and the metrics of a micro-batch."""

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        if split == "test" and not has_sides(by_plain_name(fields)):
            return super().recognise(fields, source, split)
        return self.adopt(pair_shape(fields, self.naming_prompt(fields), source))

    def encode(self, example: Example) -> Row:
        if isinstance(example, Preference):
            return judged_row(self, answers_in(self, example), self.max_length)
        # A prompt to answer, which has no loss.
        return super().encode(as_prompt(example)) | {"items": 0}

    def encode_all(self, example: Example) -> list[Row]:
        return [self.encode(example)]

    def show(self, row: Row) -> str:
        return show_pair(self, row)

    def why_unlearnt(self, is_cut: bool) -> str:
        return why_alike(self.max_length, is_cut) if self.sequences_per_row > 1 else super().why_unlearnt(is_cut)

    def targets_of(self, sequence: Row, number: int) -> list[int]:
        """The token to predict at each position of a row's sequence with this number."""
        return next_tokens(sequence)

    def collate(self, rows: list[Row]) -> Batch:
        count = self.sequences_per_row
        sequences = (
            self.with_an_image([branch for row in rows for branch in branches_of(row)]) or [self.idle_row()] * count
        )
        batch, places = self.laid_out(sequences)
        wanted = np.concatenate([self.targets_of(each, at % count) for at, each in enumerate(sequences)])
        distinct, picks, _ = self.distinct_targets(places, wanted)
        # Each token's sequence, or one past the last for a token outside the answers.
        owners = np.repeat(np.arange(len(sequences)), [each["source_size"] for each in sequences])
        owners[np.concatenate([*map(next_tokens, sequences)]) == IGNORED] = len(sequences)
        lengths = torch.tensor(np.bincount(owners, minlength=len(sequences) + 1)[:-1]).view(-1, count)
        return (
            batch
            | distinct
            | {"picks": torch.tensor(picks), "owners": torch.tensor(owners[learnt_here(places, wanted)])}
            | {"lengths": lengths}
            | {"checksums": [each.get("checksum") for each in sequences[::count]]}
            | {"labels": torch.tensor([bool(each.get("score")) for each in sequences[::count]])}
        )

    def probe_batch(self, rows: int, source: int, target: int) -> Batch:
        return self.collate([self.probe_row(source)] * rows) | self.probe_terms()

    def probe_terms(self) -> Batch:
        """Made-up `step_terms`, for tracing."""
        return {}

    def _sums(self, caller: nn.Module, batch: Batch) -> Tensor:
        """Each sequence's log-probability, and last that of the other tokens. Small differences of these matter."""
        with self.attending(batch):
            found = log_probabilities(caller, self.model, self.model_inputs(batch), self.supervision(batch), self.tail)
        picks, owners = (batch[name].to(self.device) for name in ("picks", "owners"))
        tokens = found.to(self.device, torch.float64).index_select(0, picks)
        return self.over_all_tokens(batch, tokens.new_zeros(batch["lengths"].numel() + 1).index_add(0, owners, tokens))

    def sequence_scores(self, batch: Batch) -> Tensor:
        return self._sums(self.model, batch)[:-1].view_as(batch["lengths"])

    def reference_of(self, batch: Batch) -> Tensor:
        if self.references is None:
            return torch.zeros_like(batch["lengths"], dtype=torch.float64, device=self.device)
        return torch.tensor(self.references.of(batch["checksums"])).to(self.device, non_blocking=True)

    def compute_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        sums, lengths = self._sums(caller, batch), batch["lengths"].to(self.device)
        scores = Scores(sums[:-1].view_as(lengths), lengths.clamp(min=1), self.reference_of(batch), sums[-1])
        return self.objective(scores, batch | {"weights": lengths.amin(dim=1) > 0})

    def facts(self) -> dict[str, str]:
        objective = f"beta {self.beta:g}, without dropout"
        if self.references is not None:
            objective += f", against {ReferenceFlags.of(self.settings).reference_model or 'the starting model'}"
        return {"objective": objective}


def pairs_per_token(context: StepContext, column: str, skipped: int = 0) -> float:
    """The weight that makes a sum over the step's chosen tokens their mean, once it is divided by the step's pairs.

    The first entry of `column`, less `skipped`, is a pair's count of such tokens.
    """
    rows = context.rows.table.select_columns(["items", column])[context.indices.tolist()]
    counts = [each[0] - skipped for each, items in zip(rows[column], rows["items"], strict=True) if items]
    return len(counts) / max(1, sum(counts))
