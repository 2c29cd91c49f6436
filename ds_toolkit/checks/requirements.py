"""The start-up checks that refuse a model outright, because the toolkit could not train it correctly."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_toolkit.batching.collate import padded_inputs
from ds_toolkit.checks.comparison import FP32_TOLERANCE, Closeness, Probe
from ds_toolkit.checks.runner import ProbeRunner
from ds_toolkit.compat.patching import all_entered
from ds_toolkit.compat.torch.private import tree_map_only
from ds_toolkit.data.rows import Row
from ds_toolkit.errors import UserError
from ds_toolkit.tasks.parts.balancing import Routers


def are_outputs_close(together: Tensor, alone: Tensor) -> bool:
    """Whether a head's outputs, such as a classifier's logits, are as close as fp32 requires."""
    # Clamp the norm to at least 1, because a new head's logits may be near zero while their rounding error comes from
    # hidden states near one.
    return bool((alone - together).norm() <= FP32_TOLERANCE * together.norm().clamp(min=1))


def require_independent_rows(
    runner: ProbeRunner,
    together: Callable[[list[Row]], Tensor],
    alone: Callable[[Row], Tensor],
    closeness: Closeness = are_outputs_close,
    outputs: Tensor | None = None,
) -> None:
    """Refuse a model that gives two rows different outputs in a padded batch than when each row runs alone.

    The function `together` runs several rows as a batch, and the function `alone` runs one row. Both return a tensor
    whose first dimension has the rows' outputs in order. The test rows are `encoder.probe_rows()`. A caller that has
    already run `together` on them can pass the result as `outputs`, which saves a forward pass.
    """
    encoder, comparison, rows = runner.task.encoder, runner.comparison, runner.task.encoder.probe_rows()
    batched = Probe(partial(together, rows), outputs)
    is_independent = comparison.agree(batched, Probe(lambda: torch.cat([alone(row) for row in rows])), closeness)
    if is_independent and comparison.settings.is_rounded_coarsely:
        # Also change only the first row's tokens, because that reveals a dependence between rows even if it is below
        # the rounding noise. The first row keeps its last token, since a classifier may look for that token.
        tokens = rows[0]["input_ids"]
        other = rows[0] | {"input_ids": [*encoder.probe_tokens(len(tokens) - 1, seed=8), tokens[-1]]}
        beside_other = Probe(partial(together, [other, rows[1]]))
        of_second = itemgetter(slice(len(alone(rows[0])), None))
        is_independent = comparison.is_independent(batched.part(of_second), beside_other.part(of_second))
    if not is_independent:
        raise UserError(
            "This model gives a row another result beside other rows or padding than alone, so training would "
            "depend on the strategy. Use another model, or try --attn_implementation eager."
        )


def require_causal(runner: ProbeRunner) -> None:
    """Refuse a model whose outputs for a row's first tokens change with its later tokens."""
    _, other, row = runner.three_rows()
    probes = (runner.alone(tokens).part(lambda outputs: outputs[:3]) for tokens in (row, row[:3] + other[:2]))
    if not runner.comparison.is_independent(*probes):
        raise UserError("This model sees later tokens, so it cannot learn to predict them. Use a decoder model.")


def require_reward_model(runner: ProbeRunner) -> None:
    """Refuse a classifier that cannot be trained as a reward model.

    The model must score every token, must be causal, and must give a row the same score in a batch as alone.
    """
    model = runner.model
    if model.token_scores(model.module, runner.collate(runner.task.encoder.probe_rows()))[1].shape != (2, 7, 1):
        raise UserError(
            "This model's classifier does not score each token. Use a decoder, such as the model whose answers it is "
            "to score."
        )
    require_causal(runner)
    require_independent_rows(
        runner,
        together=runner.outputs,
        alone=lambda row: model.module(**model.inputs(runner.collate([row]))).logits.flatten().to(model.device),
    )


def require_usual_balancing_loss(runner: ProbeRunner) -> None:
    """Refuse a mixture of experts whose built-in balancing loss differs from the toolkit's formula in `Routers`.

    Both losses are computed from the same logits in fp32, so the run's precision does not matter.
    """
    module, remedy = runner.model.module, "Set --router_aux_loss_coef to 0."
    inputs = runner.model.inputs({"inputs": padded_inputs([*runner.three_rows()[1:]], runner.task.encoder.pad_id)})
    routers, weights = Routers(module), inputs["attention_mask"].flatten()
    parts = [part for part in module.modules() if isinstance(part, PreTrainedModel)]
    with (
        routers.recording() as recorded,
        all_entered(part.register_forward_hook(_upcast_router_logits) for part in parts),
    ):
        own = getattr(module(**inputs, output_router_logits=True), "aux_loss", None)
    logits = [layer.float() for layer in recorded]
    if not (logits and isinstance(own, Tensor) and all(layer.shape[:-1].numel() == len(weights) for layer in logits)):
        raise UserError(f"This model does not report its routers' logits and their balancing loss. {remedy}")
    found = routers.loss(logits, weights, routers.choices(logits, weights))
    if not abs(found - own) <= FP32_TOLERANCE * own:
        raise UserError(
            f"This model's balancing loss ({float(own):.6g}) is not the usual one ({float(found):.6g}), which "
            f"alone can be computed for a whole step. {remedy}"
        )


def _upcast_router_logits(_module: nn.Module, _inputs: Any, output: Any) -> None:
    if getattr(output, "router_logits", None):
        output.router_logits = tree_map_only(Tensor, Tensor.float, output.router_logits)
