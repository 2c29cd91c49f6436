"""Runs the forward passes on made-up rows whose outputs the start-up checks compare."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ds_toolkit.batching.batches import TokenBatch, first_targets
from ds_toolkit.batching.collate import DecoderCollator
from ds_toolkit.checks.comparison import Comparison, Probe
from ds_toolkit.compat.torch.private import tree_leaves
from ds_toolkit.data.rows import Row
from ds_toolkit.models.load.build import base_model
from ds_toolkit.ops.attention.pack import Pack, lay_out
from ds_toolkit.tasks.parts.cross_entropy import CrossEntropy
from ds_toolkit.tasks.parts.fast_paths import FastPaths
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.task import Task


@dataclass(frozen=True)
class ProbeRunner:
    """Runs a task's model on made-up rows for the start-up checks, with the optimisations in `model.paths` turned on.

    A language model or a reward model is run with a simple substitute loss, such as plain cross-entropy. The task's
    real loss is not used, because it may need preference pairs, a second model or the other rows of a step.
    """

    task: Task
    model: LoadedModel
    comparison: Comparison

    def with_paths(self, paths: FastPaths) -> "ProbeRunner":
        return replace(self, model=replace(self.model, paths=paths))

    def with_reason(self, name: str, reason: str | None) -> "ProbeRunner":
        return self.with_paths(self.model.paths.with_reason(name, reason))

    def collate(self, rows: list[Row]) -> Any:
        """Collate these rows into a batch that the `loss` method can run."""
        task = self.task
        collator = DecoderCollator(task.encoder) if task.is_causal and task.generates else task.collator
        return collator(rows, self.model.batch_format._replace(needs_image=False))

    def loss(self, batch: Any) -> Tensor:
        """Run the model on a batch, and return a scalar loss for the start-up checks.

        A language model gets the cross-entropy, and a reward model gets the summed softplus of its scores. Any other
        model gets its task's loss.
        """
        objective, model = CrossEntropy() if self.task.generates else self.task.objective, self.model
        if self.task.trains_reward_model:
            return softplus(objective.outputs(model, model.module, batch)).sum()
        return objective.loss(model, model.module, batch, training=False).total

    def outputs(self, rows: list[Row]) -> Any:
        """Run the rows as one batch, and return the objective's outputs, such as a classifier's logits.

        This is only for tasks that do not generate text.
        """
        return self.task.objective.outputs(self.model, self.model.module, self.collate(rows))

    def states(self, lengths: list[int]) -> Tensor:
        """Run one batch of made-up rows with these lengths, and return the model's last hidden states.

        The checks compare hidden states rather than losses, because a newly initialised output head could hide a
        change.
        """
        rows = [*map(self.task.encoder.probe_row, lengths)]
        states = self.head_states(self.collate(rows)) if self.task.generates else self.body_states(rows)
        if self.model.paths.packs and (shard := self.model.sequence_shard):
            return shard.joined(states)[:, : sum(row["source_size"] for row in rows)]
        return states

    def body_states(self, rows: list[Row]) -> Tensor:
        """Run the rows as one batch, and return the last hidden states of a model that does not generate text.

        Packed rows give the shape (1, tokens, width). An encoder keeps only the first token of each packed row.
        """
        outputs = list[Any]()
        with base_model(self.model.module).base_model.register_forward_hook(lambda *call: outputs.append(call[-1])):
            self.loss(self.collate(rows))
        states: Tensor = tree_leaves(outputs)[0]
        return states.flatten(0, 1)[None] if self.model.paths.packs else states

    def head_states(self, batch: TokenBatch) -> Tensor:
        """Run the batch, and return the hidden states that enter a language model's output head.

        A hook on the head captures them, because some models have no single module that returns these states.
        """
        head, seen = self.model.module.get_output_embeddings(), list[Tensor]()
        with head.register_forward_pre_hook(lambda _head, arguments: seen.append(arguments[0])):
            self.loss(first_targets(batch, 1))
        return seen[0]

    def token_outputs(self, inputs: dict[str, Tensor]) -> Any:
        """Run a decoder on one sequence, and return a vector for each token.

        The vectors are a language model's logits, or the hidden states that enter a classifier's head.
        """
        if self.task.generates:
            return self.model.module(**self.model.inputs({"inputs": inputs})).logits[0].float()
        return self.model.token_scores(self.model.module, {"inputs": inputs})[0][0].float()

    def alone(self, row: list[int]) -> Probe:
        """Return a `Probe` (a repeatable forward pass) that gives a decoder's outputs for this row by itself."""
        return Probe(lambda: self.token_outputs({"input_ids": torch.tensor([row])}))

    def last_in_pack(self, rows: list[list[int]], shared: list[int]) -> Probe:
        """Return a `Probe` (a repeatable forward pass) that packs these rows, and gives the outputs for the last row.

        `shared` gives the number of leading tokens that each row shares with the previous row.
        """
        inputs, pack, places = lay_out(rows, shared)
        return Probe(lambda: self.pack_outputs(inputs, pack)[places[-len(rows[-1]) :].tolist()])

    def pack_outputs(self, inputs: dict[str, Tensor], pack: Pack) -> Any:
        """Return a decoder's output for each token of a packed sequence, computed without sequence parallelism."""
        with replace(self.model, sequence_shard=None).attending({"inputs": inputs, "pack": pack}):
            return self.token_outputs(inputs)

    def three_rows(self) -> tuple[list[int], list[int], list[int]]:
        """Return three made-up lists of token ids, whose lengths are 6, 6 and 5."""
        tokens = self.task.encoder.probe_tokens
        return tokens(6, seed=1), tokens(6, seed=2), tokens(5, seed=3)
