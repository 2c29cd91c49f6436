"""The forward passes on made-up rows that the start-up checks compare."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ds_toolkit.batching.batches import TokenBatch, first_targets
from ds_toolkit.batching.collate import DecoderCollator
from ds_toolkit.checks.comparison import Comparison
from ds_toolkit.checks.probe import Probe
from ds_toolkit.compat.torch.private import tree_leaves
from ds_toolkit.data.rows import Row
from ds_toolkit.models.load.build import base_model
from ds_toolkit.ops.attention.packing import lay_out
from ds_toolkit.tasks.parts.cross_entropy import CrossEntropy
from ds_toolkit.tasks.parts.fast_paths import FastPaths
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.task import Task


@dataclass(frozen=True)
class Passes:
    """Runs a task's model for the start-up checks, with a given set of fast paths turned on.

    It uses a simple loss, which needs no preference pairs, no second model and no other rows of a step.
    """

    task: Task
    model: LoadedModel
    comparison: Comparison

    def with_paths(self, paths: FastPaths) -> "Passes":
        return replace(self, model=replace(self.model, paths=paths))

    def with_reason(self, name: str, reason: str | None) -> "Passes":
        return self.with_paths(self.model.paths.with_reason(name, reason))

    def collate(self, rows: list[Row]) -> Any:
        """Collate these rows into a batch that the `loss` method can run."""
        task = self.task
        collator = DecoderCollator(task.encoder) if task.is_causal and task.generates else task.collator
        return collator(rows, self.model.batch_format._replace(needs_image=False))

    def loss(self, batch: Any) -> Tensor:
        """Return a language model's cross-entropy, a function of a reward model's scores, or the task's own loss."""
        objective, model = CrossEntropy() if self.task.generates else self.task.objective, self.model
        if self.task.is_causal and not self.task.generates:
            return softplus(objective.outputs(model, model.module, batch)).sum()
        return objective.loss(model, model.module, batch, training=False).total

    def outputs(self, rows: list[Row]) -> Any:
        """Return the outputs of a model that does not generate."""
        return self.task.objective.outputs(self.model, self.model.module, self.collate(rows))

    def states(self, lengths: list[int]) -> Tensor:
        """Return the last hidden states for made-up rows of these lengths.

        The checks compare hidden states because the loss of a newly initialised head could hide a change.
        """
        rows, outputs = [*map(self.task.encoder.probe_row, lengths)], list[Any]()
        if self.task.generates:
            states = self.head_states(self.collate(rows))
        else:
            with base_model(self.model.module).base_model.register_forward_hook(lambda *call: outputs.append(call[-1])):
                self.loss(self.collate(rows))
            states = tree_leaves(outputs)[0]
        if self.model.paths.packs and (shard := self.model.sequence_shard):
            return shard.joined(states)[:, : sum(row["source_size"] for row in rows)]
        return states

    def head_states(self, batch: TokenBatch) -> Tensor:
        """Run the batch, and return the hidden states that enter a language model's output head.

        They are captured at the head, because not every model calls its body as one module.
        """
        head, seen = self.model.module.get_output_embeddings(), list[Tensor]()
        with head.register_forward_pre_hook(lambda _head, arguments: seen.append(arguments[0])):
            self.loss(first_targets(batch, 1))
        return seen[0]

    def token_outputs(self, inputs: dict[str, Tensor]) -> Any:
        """Return a decoder's output for each token of one sequence."""
        if self.task.generates:
            return self.model.module(**self.model.inputs({"inputs": inputs})).logits[0].float()
        return self.model.token_scores(self.model.module, {"inputs": inputs})[0][0].float()

    def alone(self, row: list[int]) -> Probe:
        """Return a `Probe` (a repeatable forward pass) that gives a decoder's outputs for this row by itself."""
        return Probe(lambda: self.token_outputs({"input_ids": torch.tensor([row])}))

    def last_in_pack(self, rows: list[list[int]], shared: list[int]) -> Probe:
        """Return a `Probe` that packs these rows on this rank, and gives a decoder's outputs for the last row."""
        (inputs, pack, places), whole = lay_out(rows, shared), replace(self.model, sequence_shard=None)

        def run() -> Any:
            with whole.attending({"inputs": inputs, "pack": pack}):
                return self.token_outputs(inputs)[places[-len(rows[-1]) :].tolist()]

        return Probe(run)

    def three_rows(self) -> tuple[list[int], list[int], list[int]]:
        """Return two different rows of 6 tokens, and a third of 5."""
        tokens = self.task.encoder.probe_tokens
        return tokens(6, seed=1), tokens(6, seed=2), tokens(5, seed=3)
