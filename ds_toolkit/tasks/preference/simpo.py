"""Simple preference optimisation (Meng et al. 2024), as TRL's CPO trainer has it without its supervised term."""

from typing import Literal
from ds_toolkit.config.facts import CHECKED, PATH, TRACE, flag
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.tasks.parts.flags import DecoderFlags, LanguageModelFlags
from ds_toolkit.tasks.preference.pairs import PreferenceFlags, ReferenceFlags
from ds_toolkit.tasks.parts.objective import Loss, StepContext
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.batching.batches import Batch
from ds_toolkit.tasks.preference.pairs import PreferenceBatch, PreferenceObjective, PreferenceTask, Scores, pairs_per_token, reward_metrics, summed, REWARD_METRICS
from ds_toolkit.tokenize.decoder import DecoderEncoder
from ds_toolkit.tokenize.pairs import PairEncoder
from torch.nn.functional import logsigmoid



class SimpoFlags(PreferenceFlags, task="simpo"):
    """The flags of --task simpo."""

    accepts = (*PreferenceFlags.accepts, "label_smoothing_factor")

    simpo_gamma: float = flag(0.5, "the target margin between the chosen and the rejected reward", CHECKED, at_least=0)


class SimpoObjective(PreferenceObjective):
    """Makes the chosen answer's mean log-probability higher than the rejected one's, by a margin."""

    def loss_of(self, scores: Scores, batch: PreferenceBatch) -> Loss:
        rewards, smoothing = self.beta * scores.sums / scores.lengths, self.settings.label_smoothing_factor
        margins = rewards[:, 0] - rewards[:, 1] - SimpoFlags.of(self.settings).simpo_gamma
        losses = (smoothing - 1) * logsigmoid(margins) - smoothing * logsigmoid(-margins)
        return summed(losses, reward_metrics(rewards), scores.is_real)


class Simpo(PreferenceTask):
    """Trains on pairs, without a reference model."""

    name = "simpo"
    flags_class = SimpoFlags
    objective_class = SimpoObjective
