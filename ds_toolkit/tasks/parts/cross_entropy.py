"""The objective of supervised training: the cross-entropy of the tokens to predict."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ds_toolkit.batching.batches import TokenBatch, with_terms
from ds_toolkit.ops.attention.prefix_cache import CacheUse
from ds_toolkit.ops.loss.head_loss import Supervision, summed_loss
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective


@dataclass(frozen=True)
class CrossEntropy(Objective[TokenBatch]):
    """The cross-entropy summed over a batch's targets. Label smoothing applies in training only."""

    smoothing: float = 0.0
    allows_prefix_cache = True

    def loss(self, model: LoadedModel, engine: nn.Module, batch: TokenBatch, *, training: bool) -> Loss:
        return token_loss(model, engine, batch, model.supervision(batch, self.smoothing if training else 0.0))


def run_prefixes(model: LoadedModel, engine: nn.Module, prefixes: TokenBatch, use: CacheUse) -> Tensor:
    """Run the model on a batch of the prefix cache's prefixes, and return a loss of zero that depends on the pass."""
    batch = with_terms(prefixes, {"pack": replace(prefixes["pack"], cache_use=use)})
    return token_loss(model, engine, batch, model.supervision(batch)).total


def token_loss(model: LoadedModel, engine: nn.Module, batch: TokenBatch, targets: Supervision) -> Loss:
    """Run the model on a batch, and return the per-token loss that `targets` defines, summed over the target tokens.

    The metric `mean_token_accuracy` in the result counts the target tokens that were the model's top prediction.
    """
    with model.attending(batch):
        loss = summed_loss(engine, model.module, model.inputs(batch), targets, model.paths.logit_transform)
    if shard := model.shard_of(batch):
        own = torch.stack([loss.double(), sum(targets.hits or (), loss.new_zeros((), dtype=torch.float64))])
        loss, all_hits = shard.total(own)
        return Loss(loss.float(), {"mean_token_accuracy": all_hits} if targets.hits is not None else {})
    # In a pipeline, only the stage with the head has seen logits.
    hits = {"mean_token_accuracy": torch.stack(targets.hits).sum().to(model.device)} if targets.hits else {}
    return Loss(loss.to(model.device), hits)
