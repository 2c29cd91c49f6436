"""Computes the load-balancing loss of a mixture of experts over a whole step, across micro-batches and ranks.

With E experts, the loss is E x sum(f x p). For each expert, f is the share of tokens that chose the expert, and p is
the expert's mean router probability. Both are taken over all layers. f has no gradient, so once f is known, the loss is
a sum over tokens, which each micro-batch can compute separately.

To find f, each rank counts how many tokens chose each expert, and the ranks add up their counts. A rank counts its
first micro-batch during the normal forward pass. It counts its other micro-batches beforehand, in an extra forward pass
without gradients.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NotRequired

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_toolkit.batching.batches import BatchFormat, TokenBatch, first_targets, with_terms
from ds_toolkit.batching.collate import DecoderCollator
from ds_toolkit.compat.deepspeed.autoep import is_autoep_layer
from ds_toolkit.compat.patching import all_entered
from ds_toolkit.compat.transformers.private import model_classes, recordable_outputs
from ds_toolkit.data.rows import Row
from ds_toolkit.models.experts import experts_per_token
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.parts.cross_entropy import CrossEntropy
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective, StepContext
from ds_toolkit.utils.notices import notify


def without_router_loss(source: ModelSource, task_name: str | None = None) -> ModelSource:
    """Turn off a mixture of experts' built-in balancing loss in its config, and return the updated `source`.

    The built-in loss is computed per micro-batch, so it would make the result depend on how rows are batched. If
    `task_name` is given, tell the user that the task of this name trains without any balancing loss.
    """
    config = source.config.get_text_config()
    if not getattr(config, "output_router_logits", False):
        return source
    if task_name:
        notify(f"The config's balancing loss is for supervised training, and is off in {task_name}.")
    config.output_router_logits = False
    return replace(source, outputs_router_logits=True)


def may_define_balancing_loss(source: ModelSource) -> bool:
    """Whether the model's source code may define a load-balancing loss for a mixture of experts.

    The result is always true for a model with remote code, because only running that code can tell.
    """
    model_class = model_classes(source.auto_class).get(type(source.config), None)
    return model_class is None or hasattr(sys.modules[model_class.__module__], "load_balancing_loss_func")


class Routers:
    """Finds the router modules of a mixture of experts, records their logits, and computes the balancing loss."""

    def __init__(self, model: Any) -> None:
        self.top_k = experts_per_token(model.config)
        parts = (module for module in model.modules() if isinstance(module, PreTrainedModel))
        declared = [router for part in parts if (router := (recordable_outputs(part) or {}).get("router_logits"))]
        places = {getattr(router, "target_class", router): getattr(router, "index", 1) for router in declared}
        # For each router, the index of the logits in its output. AutoEP's layers have routers of their own.
        self.places: dict[nn.Module, int] = {
            module.router.gate: 0 for module in model.modules() if is_autoep_layer(module)
        } or {module: places[type(module)] for module in model.modules() if type(module) in places}

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Yield a list that collects each layer's router logits, as (tokens, experts), during the `with` block.

        The hooks only collect the logits. The loss is computed from them outside the transformer blocks, because
        activation checkpointing may run a block a second time.
        """
        logits: list[Tensor] = []

        def note(module: nn.Module, _inputs: Any, output: Any) -> None:
            logits.append(output if isinstance(output, Tensor) else output[self.places[module]])

        with all_entered(module.register_forward_hook(note) for module in self.places):
            yield logits

    def choices(self, logits: list[Tensor], weights: Tensor) -> Tensor:
        """Count the tokens that chose each expert, and return the counts as (layers, experts).

        `weights` says how often each token counts: 0 for padding, and more than 1 in a prefix that several rows share.
        """
        chosen = torch.stack([layer.detach().softmax(dim=-1).topk(self.top_k).indices.flatten() for layer in logits])
        counts = chosen.new_zeros(len(logits), logits[0].shape[-1])
        return counts.scatter_add_(1, chosen, weights.repeat_interleave(self.top_k).expand_as(chosen))

    def loss(self, logits: list[Tensor], weights: Tensor, choices: Tensor) -> Tensor:
        """Return one micro-batch's contribution to the step's balancing loss.

        `logits` are the micro-batch's router logits, and `weights` says how often each of its tokens counts. `choices`
        is the number of tokens that chose each expert in the whole step.
        """
        tokens = choices.sum() / self.top_k
        shares = choices.sum(dim=0) / tokens
        # Multiply and sum by hand, because a matrix product would run in half precision under autocast, or in TF32.
        parts = [(layer.flatten(0, -2).softmax(dim=-1).float() * shares).sum(dim=1) for layer in logits]
        return (torch.stack(parts) * weights).sum() * len(shares) / tokens


class BalancedBatch(TokenBatch):
    """A decoder's micro-batch, with the extra entries that the routers' load-balancing loss needs."""

    # (tokens,): for each position of the flattened input, how many rows pass through it. Padding has 0.
    token_weights: Tensor
    # In training: the step that the batch belongs to, and its index in that step on this rank.
    step: NotRequired["BalancedStep"]
    number: NotRequired[int]


@dataclass(frozen=True)
class BalancingCollator:
    """Collates rows for a decoder, and adds `token_weights`: how often each token counts in the balancing loss."""

    decoder: DecoderCollator

    def __call__(self, rows: list[Row], form: BatchFormat) -> BalancedBatch:
        batch, places = self.decoder.with_places(rows, form)
        weights = torch.tensor(np.bincount(places, minlength=batch["inputs"]["input_ids"].numel()))
        return BalancedBatch(**batch, token_weights=weights if rows else torch.zeros_like(weights))


@dataclass(frozen=True)
class BalancedCrossEntropy(Objective[BalancedBatch]):
    """The loss of a mixture of experts: cross-entropy, plus `coefficient` times the routers' balancing loss.

    Evaluation computes only the cross-entropy.
    """

    cross_entropy: CrossEntropy
    coefficient: float

    def prepare_step(
        self, model: LoadedModel, batches: list[BalancedBatch], context: StepContext
    ) -> list[BalancedBatch]:
        step = BalancedStep(self, model, batches, context)
        return [with_terms(batch, {"step": step, "number": number}) for number, batch in enumerate(batches)]

    def loss(self, model: LoadedModel, engine: nn.Module, batch: BalancedBatch, *, training: bool) -> Loss:
        if "step" in batch:
            return batch["step"].loss(engine, batch)
        return self.cross_entropy.loss(model, engine, batch, training=training)

    def facts(self) -> dict[str, str]:
        return {"balancing": f"the routers' loss over each step, with a weight of {self.coefficient}"}


class BalancedStep:
    """Counts how many tokens chose each expert during one optimizer step, and computes the balancing loss from that."""

    def __init__(
        self, objective: BalancedCrossEntropy, model: LoadedModel, batches: list[BalancedBatch], context: StepContext
    ) -> None:
        """Count the tokens that choose each expert in this rank's micro-batches, in a forward pass without gradients.

        The first micro-batch is skipped, because `loss` counts its tokens during its training pass.
        """
        self.objective, self.model, self.routers, self.world = objective, model, Routers(model.module), context.world
        self.own_items = sum(int(b["counts"].sum()) if "counts" in b else len(b["targets"]) for b in batches)
        # Each micro-batch gets a seed, so that its counting pass and its training pass draw the same random noise.
        self.seeds = torch.randint(2**62, (len(batches),)).tolist()
        self.later: list[Tensor] = []
        if len(batches) > 1:
            with context.forward_only():
                for number, batch in enumerate(batches[1:], 1):
                    # Drop the targets, so that the output head has no work in this pass.
                    _, logits, weights = self._run(model.module, first_targets(batch, 0), number)
                    self.later.append(self.routers.choices(logits, weights))

    def _run(self, engine: nn.Module, batch: BalancedBatch, number: int) -> tuple[Loss, list[Tensor], Tensor]:
        torch.manual_seed(self.seeds[number])
        with self.routers.recording() as logits:
            loss = self.objective.cross_entropy.loss(self.model, engine, batch, training=True)
        return loss, logits, batch["token_weights"].to(self.world.device, non_blocking=True)

    def loss(self, engine: nn.Module, batch: BalancedBatch) -> Loss:
        """Return a micro-batch's summed cross-entropy, plus the micro-batch's part of the balancing loss.

        The balancing loss is multiplied by the step's number of target tokens, because the trainer later divides the
        whole loss by that number.
        """
        plain, logits, weights = self._run(engine, batch, batch["number"])
        metrics = dict(plain.metrics)
        if batch["number"] == 0:
            own = sum(self.later, self.routers.choices(logits, weights))
            sums = self.world.all_reduce_sum(torch.cat([own.flatten(), own.new_full((1,), self.own_items)]))
            self.choices, self.items = sums[:-1].view_as(own), sums[-1]
            load = self.choices / self.choices.float().mean() * self.items / self.world.size
            metrics |= {"expert_load_max": load.max(), "expert_load_min": load.min()}
        balance = self.routers.loss(logits, weights, self.choices) * self.items
        return Loss(plain.total + self.objective.coefficient * balance, metrics | {"aux_loss": balance})
