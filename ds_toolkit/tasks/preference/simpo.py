"""Simple preference optimisation (Meng et al. 2024).

The loss equals the SimPO loss of TRL's CPO trainer, without that trainer's added supervised term.
"""

from torch.nn.functional import logsigmoid

from ds_toolkit.config.facts import CHECKED, flag
from ds_toolkit.tasks.parts.objective import Loss
from ds_toolkit.tasks.preference.pairs import (
    PreferenceBatch,
    PreferenceFlags,
    PreferenceObjective,
    PreferenceTask,
    Scores,
    reward_metrics,
    summed,
)


class SimpoFlags(PreferenceFlags, task="simpo"):
    """The flags of --task simpo, which add the target margin to the flags of all preference tasks."""

    accepts = (*PreferenceFlags.accepts, "label_smoothing_factor")

    simpo_gamma: float = flag(0.5, "the target margin between the chosen and the rejected reward", CHECKED, at_least=0)


class SimpoObjective(PreferenceObjective):
    """The SimPO loss, which pushes the chosen answer's mean log-probability a margin above the rejected answer's."""

    def loss_of(self, scores: Scores, batch: PreferenceBatch) -> Loss:
        rewards, smoothing = self.beta * scores.sums / scores.lengths, self.settings.label_smoothing_factor
        margins = rewards[:, 0] - rewards[:, 1] - SimpoFlags.of(self.settings).simpo_gamma
        losses = (smoothing - 1) * logsigmoid(margins) - smoothing * logsigmoid(-margins)
        return summed(losses, reward_metrics(rewards), scores.is_real)


class Simpo(PreferenceTask):
    """The SimPO task, which trains on pairs of a chosen and a rejected answer, and needs no reference model."""

    name = "simpo"
    flags_class = SimpoFlags
    objective_class = SimpoObjective
