"""Odds-ratio preference optimisation (Hong et al. 2024), as TRL defines it."""

from torch.nn.functional import logsigmoid

from ds_toolkit.batching.steps import Batch
from ds_toolkit.data.examples import IGNORED, Example
from ds_toolkit.data.rows import Row
from ds_toolkit.tasks.base import Loss, StepContext
from ds_toolkit.tasks.preference import PreferenceFlags, PreferenceTask, Scores, pairs_per_token, reward_metrics, summed

# The odds of a certain answer would be infinite.
_NEARLY_CERTAIN = -1e-7


class OrpoFlags(PreferenceFlags, task="orpo"):
    """ORPO takes only the flags that all preference tasks take."""


class Orpo(PreferenceTask):
    """Learns the prompt and the chosen answer, and raises its odds over the other's. It needs no reference."""

    name = "orpo"
    flags_class = OrpoFlags

    def encode(self, example: Example) -> Row:
        row = super().encode(example)
        return row | {"learnt": row["branches"][0] - 1 + row["segments"][1]} if row["items"] else row

    def targets_of(self, sequence: Row, number: int) -> list[int]:
        is_whole = number == 0 and set(sequence["labels"]) != {IGNORED}
        return [*sequence["input_ids"][1:], IGNORED] if is_whole else super().targets_of(sequence, number)

    def step_terms(self, context: StepContext) -> Batch:
        return {"per_token": pairs_per_token(context, "branches", skipped=1)}

    def probe_terms(self) -> Batch:
        return {"per_token": 1.0}

    def objective(self, scores: Scores, batch: Batch) -> Loss:
        means = scores.sums / scores.lengths
        odds = means - (-means.clamp(max=_NEARLY_CERTAIN).expm1()).log()
        loss = summed(
            -self.beta * logsigmoid(odds[:, 0] - odds[:, 1]), reward_metrics(self.beta * means), batch["weights"]
        )
        supervised = -(scores.sums[:, 0].sum() + scores.others).float() * batch["per_token"]
        return Loss(loss.total + supervised, {**loss.metrics, "nll_loss": supervised})
