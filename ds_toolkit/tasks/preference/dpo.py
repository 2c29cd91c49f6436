"""Direct preference optimisation (Rafailov et al. 2023), with the variants of its loss as TRL defines them."""

from typing import Literal

from torch import Tensor
from torch.nn.functional import logsigmoid

from ds_toolkit.batching.batches import Batch
from ds_toolkit.config.facts import CHECKED, flag
from ds_toolkit.errors import UserError
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, StepContext
from ds_toolkit.tasks.preference.pairs import (
    PreferenceBatch,
    PreferenceObjective,
    PreferenceTask,
    ReferenceFlags,
    Scores,
    pairs_per_token,
    reward_metrics,
    summed,
)
from ds_toolkit.tokenize.decoder import DecoderEncoder


class DpoFlags(ReferenceFlags, task="dpo"):
    """The flags of --task dpo, which choose the variant of the loss and the weight of an added supervised loss."""

    accepts = (*ReferenceFlags.accepts, "label_smoothing_factor")

    loss_type: Literal["sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down"] = flag(
        "sigmoid", "the variant of the DPO loss, as in TRL", CHECKED
    )
    sft_weight: float = flag(0.0, "the weight of a supervised loss on the chosen answers", CHECKED, at_least=0)


class DpoObjective(PreferenceObjective):
    """The DPO loss, which pushes the chosen answer's log-ratio above the rejected answer's log-ratio.

    An answer's log-ratio is its log-probability under the trained model, minus that under the reference model.
    """

    reference_answers = 2

    def __init__(self, encoder: DecoderEncoder) -> None:
        super().__init__(encoder)
        self.flags, smoothing = DpoFlags.of(self.settings), self.settings.label_smoothing_factor
        if self.flags.loss_type == "robust" and not 0 < smoothing < 0.5:
            raise UserError(
                "--loss_type robust needs the share of pairs that are the wrong way round. Give a "
                "--label_smoothing_factor above 0 and below 0.5."
            )
        if smoothing and self.flags.loss_type != "robust":
            raise UserError("In dpo, --label_smoothing_factor is for --loss_type robust. Add that, or drop it.")

    def step_terms(self, model: LoadedModel, context: StepContext) -> Batch:
        return {"per_token": pairs_per_token(context, "segments")} if self.flags.sft_weight else {}

    def loss_of(self, scores: Scores, batch: PreferenceBatch) -> Loss:
        losses, ratios = self._losses(scores), scores.ratios
        metrics = reward_metrics(self.beta * ratios, scores.is_positive(ratios[:, 0] - ratios[:, 1]))
        if weight := self.flags.sft_weight:
            metrics["nll_loss"] = -scores.sums[:, 0] * batch["per_token"]
            losses = losses + weight * metrics["nll_loss"]
        return summed(losses, metrics, scores.is_real)

    def _losses(self, scores: Scores) -> Tensor:
        chosen, rejected = (self.beta * scores.ratios).unbind(dim=1)
        margins, smoothing = chosen - rejected, self.settings.label_smoothing_factor
        match self.flags.loss_type:
            case "hinge":
                return (1 - margins).relu()
            case "ipo":
                means = scores.ratios / scores.lengths
                return (means[:, 0] - means[:, 1] - 1 / (2 * self.beta)).square()
            case "robust":
                return (smoothing * logsigmoid(-margins) - (1 - smoothing) * logsigmoid(margins)) / (1 - 2 * smoothing)
            case "apo_zero":
                return (-chosen).sigmoid() + rejected.sigmoid()
            case "apo_down":
                return chosen.sigmoid() + (-margins).sigmoid()
        return -logsigmoid(margins)

    def facts(self) -> dict[str, str]:
        return {"objective": f"{self.flags.loss_type} loss, {super().facts()['objective']}"}


class Dpo(PreferenceTask):
    """The DPO task, which trains on pairs of a chosen and a rejected answer, relative to a frozen reference model."""

    name = "dpo"
    flags_class = DpoFlags
    objective_class = DpoObjective
    takes_images = True
