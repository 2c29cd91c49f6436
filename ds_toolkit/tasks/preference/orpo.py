"""Odds-ratio preference optimisation (Hong et al. 2024), as TRL defines it."""

from functools import partial

from torch.nn.functional import logsigmoid

from ds_toolkit.batching.batches import Batch
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, StepContext
from ds_toolkit.tasks.preference.pairs import (
    PreferenceBatch,
    PreferenceFlags,
    PreferenceObjective,
    PreferenceTask,
    Scores,
    pairs_per_token,
    reward_metrics,
    summed,
)
from ds_toolkit.tokenize.pairs import PairEncoder

# The upper bound on an answer's mean log-probability, because an answer of probability 1 would have infinite odds.
_NEARLY_CERTAIN = -1e-7


class OrpoFlags(PreferenceFlags, task="orpo"):
    """ORPO takes only the flags that all preference tasks take."""


class OrpoObjective(PreferenceObjective):
    """The ORPO loss, which is the sum of a supervised term and an odds-ratio term.

    The supervised term is the cross-entropy of the prompt and the chosen answer. The odds-ratio term raises the chosen
    answer's odds above the rejected answer's odds.
    """

    def step_terms(self, model: LoadedModel, context: StepContext) -> Batch:
        return {"per_token": pairs_per_token(context, "branches", skipped=1)}

    def loss_of(self, scores: Scores, batch: PreferenceBatch) -> Loss:
        means = scores.sums / scores.lengths
        odds = means - (-means.clamp(max=_NEARLY_CERTAIN).expm1()).log()
        loss = summed(
            -self.beta * logsigmoid(odds[:, 0] - odds[:, 1]), reward_metrics(self.beta * means), scores.is_real
        )
        supervised = -(scores.sums[:, 0].sum() + scores.prompts).float() * batch["per_token"]
        return Loss(loss.total + supervised, {**loss.metrics, "nll_loss": supervised})


class Orpo(PreferenceTask):
    """The ORPO task, which trains on pairs of a chosen and a rejected answer, and needs no reference model."""

    name = "orpo"
    flags_class = OrpoFlags
    objective_class = OrpoObjective
    encoder_class = partial(PairEncoder, learns_prompt=True)
