"""Direct preference optimisation (Rafailov et al. 2023), with the variants of its loss as TRL defines them."""

from typing import Literal

from torch import Tensor
from torch.nn.functional import logsigmoid

from ds_toolkit.batching.steps import Batch
from ds_toolkit.config.facts import CHECKED, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.records import Source
from ds_toolkit.errors import UserError
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.base import Loss, StepContext
from ds_toolkit.tasks.preference import PreferenceTask, ReferenceFlags, Scores, pairs_per_token, reward_metrics, summed


class DpoFlags(ReferenceFlags, task="dpo"):
    accepts = (*ReferenceFlags.accepts, "label_smoothing_factor")

    loss_type: Literal["sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down"] = flag(
        "sigmoid", "the variant of the DPO loss, as in TRL", CHECKED
    )
    sft_weight: float = flag(0.0, "the weight of a supervised loss on the chosen answers", CHECKED, at_least=0)


class Dpo(PreferenceTask):
    """Raises the chosen answer's likelihood against the reference model's by more than the rejected one's."""

    name = "dpo"
    takes_images = True
    flags_class = DpoFlags

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        smoothing = settings.label_smoothing_factor
        if DpoFlags.of(settings).loss_type == "robust" and not 0 < smoothing < 0.5:
            raise UserError(
                "--loss_type robust needs the share of pairs that are the wrong way round. Give a "
                "--label_smoothing_factor above 0 and below 0.5."
            )
        if smoothing and DpoFlags.of(settings).loss_type != "robust":
            raise UserError("In dpo, --label_smoothing_factor is for --loss_type robust. Add that, or drop it.")
        super().__init__(source, settings)

    def step_terms(self, context: StepContext) -> Batch:
        return {"per_token": pairs_per_token(context, "segments")} if DpoFlags.of(self.settings).sft_weight else {}

    def probe_terms(self) -> Batch:
        return {"per_token": 1.0}

    def objective(self, scores: Scores, batch: Batch) -> Loss:
        losses, ratios = self._losses(scores), scores.ratios
        metrics = reward_metrics(self.beta * ratios, scores.is_positive(ratios[:, 0] - ratios[:, 1]))
        if weight := DpoFlags.of(self.settings).sft_weight:
            metrics["nll_loss"] = -scores.sums[:, 0] * batch["per_token"]
            losses = losses + weight * metrics["nll_loss"]
        return summed(losses, metrics, batch["weights"])

    def _losses(self, scores: Scores) -> Tensor:
        chosen, rejected = (self.beta * scores.ratios).unbind(dim=1)
        margins, wrong = chosen - rejected, self.settings.label_smoothing_factor
        match DpoFlags.of(self.settings).loss_type:
            case "hinge":
                return (1 - margins).relu()
            case "ipo":
                means = scores.ratios / scores.lengths
                return (means[:, 0] - means[:, 1] - 1 / (2 * self.beta)).square()
            case "robust":
                return (wrong * logsigmoid(-margins) - (1 - wrong) * logsigmoid(margins)) / (1 - 2 * wrong)
            case "apo_zero":
                return (-chosen).sigmoid() + rejected.sigmoid()
            case "apo_down":
                return chosen.sigmoid() + (-margins).sigmoid()
        return -logsigmoid(margins)

    def facts(self) -> dict[str, str]:
        return {"objective": f"{DpoFlags.of(self.settings).loss_type} loss, {super().facts()['objective']}"}
