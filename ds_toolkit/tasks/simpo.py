"""Simple preference optimisation (Meng et al. 2024), as TRL's CPO trainer has it without its supervised term."""

from torch.nn.functional import logsigmoid

from ds_toolkit.batching.steps import Batch
from ds_toolkit.config.facts import CHECKED, flag
from ds_toolkit.tasks.base import Loss
from ds_toolkit.tasks.preference import PreferenceFlags, PreferenceTask, Scores, reward_metrics, summed


class SimpoFlags(PreferenceFlags, task="simpo"):
    accepts = (*PreferenceFlags.accepts, "label_smoothing_factor")

    simpo_gamma: float = flag(0.5, "the target margin between the chosen and the rejected reward", CHECKED, at_least=0)


class Simpo(PreferenceTask):
    """Makes the chosen answer's mean log-probability the higher one by a margin. It needs no reference."""

    name = "simpo"
    flags_class = SimpoFlags

    def objective(self, scores: Scores, batch: Batch) -> Loss:
        rewards, wrong = self.beta * scores.sums / scores.lengths, self.settings.label_smoothing_factor
        margins = rewards[:, 0] - rewards[:, 1] - SimpoFlags.of(self.settings).simpo_gamma
        losses = (wrong - 1) * logsigmoid(margins) - wrong * logsigmoid(-margins)
        return summed(losses, reward_metrics(rewards), batch["weights"])
