"""Defines the collator, the part of a task that turns rows into one micro-batch, and implements it for decoders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ds_toolkit.batching.batches import AnswerBatch, B, BatchFormat, ModelBatch, TokenBatch
from ds_toolkit.data.examples import IGNORED
from ds_toolkit.data.images import RowImage, within
from ds_toolkit.data.rows import Row
from ds_toolkit.data.sequences import branches_of
from ds_toolkit.ops.attention.pack import lay_out
from ds_toolkit.ops.attention.ulysses import ELSEWHERE
from ds_toolkit.tokenize.encoder import Encoder

# Given no rows, a collator must return a batch that runs and adds nothing to the loss. An idle rank needs that batch
# to take part in the collectives.
Collator = Callable[[list[Row], BatchFormat], B]
Integers = NDArray[np.int64]


def padded(rows: list[list[int]], filler: int, side: str = "right") -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler, padding_side=side)


def padded_inputs(rows: list[list[int]], pad_id: int) -> dict[str, Tensor]:
    return {"input_ids": padded(rows, pad_id), "attention_mask": padded([[1] * len(row) for row in rows], 0)}


def unpadded_positions(lengths: list[int]) -> Tensor:
    """Return the indices of the real tokens in a flattened batch of rows that are padded on the right."""
    return torch.from_numpy(np.flatnonzero(np.arange(max(lengths)) < np.array(lengths)[:, None]))


def next_tokens(sequence: Row) -> list[int]:
    """Return the label to predict at each position of a sequence."""
    return [*sequence["labels"][1:], IGNORED][: sequence["source_size"]]


def prefix_batch(prefixes: list[list[int]], shared: list[int]) -> tuple[TokenBatch, list[Integers]]:
    """Pack prefixes into a batch without targets, for the prefix cache. Also return where each one's tokens are in it.

    A rank without prefixes gets a dummy batch, with which it takes part in the collectives.
    """
    inputs, pack, places = lay_out(prefixes or [[0, 0]], shared or [0])
    by_prefix = np.split(places, np.cumsum([*map(len, prefixes)], dtype=np.int64))[:-1]
    pack = replace(pack, prefix_ends=tuple(sorted({int(tokens[-1]) for tokens in by_prefix})))
    nothing = torch.zeros(0, dtype=torch.long)
    return TokenBatch(inputs=inputs, pack=pack, positions=nothing, targets=nothing), by_prefix


@dataclass(frozen=True)
class DecoderCollator:
    """Builds a decoder's micro-batch from rows, by padding them or by packing them into one sequence.

    When rows are packed, a prefix that several rows share appears only once.
    """

    encoder: Encoder

    def __call__(self, rows: list[Row], form: BatchFormat) -> TokenBatch:
        return self.with_places(rows, form)[0]

    def with_places(self, rows: list[Row], form: BatchFormat) -> tuple[TokenBatch, Integers]:
        """Return a batch for next-token prediction, and each token's index in this rank's flattened `input_ids`."""
        sequences = self.sequences_of(rows, form)
        batch, places = self.lay_out(sequences, form)
        positions, targets, _, counts = self._distinct_targets(places, np.concatenate([*map(next_tokens, sequences)]))
        with_targets = TokenBatch(**batch, positions=positions, targets=targets)
        if (counts > 1).any():
            with_targets["counts"] = torch.tensor(counts)
        return with_targets, places

    def answers(self, sequences: list[Row], form: BatchFormat, labels: Integers, owners: Integers) -> AnswerBatch:
        """Return a batch of these sequences for a loss that needs each answer's log-probability, as in DPO.

        `labels` and `owners` are flat arrays with one entry for each token of the concatenated sequences. `labels[i]`
        is the token to predict at token i. `owners[i]` is the index of the sequence that token i belongs to.
        """
        batch, places = self.lay_out(sequences, form)
        if not form.sequence_shard and (labels[places == ELSEWHERE] != IGNORED).any():
            raise RuntimeError(
                "A token in the prefix cache has a label. Set the objective's `allows_prefix_cache` off."
            )
        positions, targets, picks, _ = self._distinct_targets(places, labels)
        return AnswerBatch(
            **batch,
            positions=positions,
            targets=targets,
            picks=torch.tensor(picks),
            owners=torch.tensor(owners[_learnt_here(places, labels)]),
        )

    def sequences_of(self, rows: list[Row], form: BatchFormat, per_row: int = 1) -> list[Row]:
        """Return the token sequences of these rows. Most rows are one sequence, and a preference pair is two.

        A dummy row is added in two cases: if there are no rows, or if the batch must contain an image and has none. The
        dummy row has `per_row` sequences, and adds nothing to the loss.
        """
        sequences, images = [branch for row in rows for branch in branches_of(row)], self.encoder.images
        if images and form.needs_image and not any(sequence.get("images") for sequence in sequences):
            return [*sequences, images.blank_row, *[self._idle_row()] * (per_row - 1)]
        return sequences or [self._idle_row()] * per_row

    def _idle_row(self) -> Row:
        return self.encoder.probe_row(2) | {
            "input_ids": [self.encoder.pad_id] * 2,
            "labels": [IGNORED] * 2,
            "is_idle": True,
        }

    def lay_out(self, sequences: Sequence[Row], form: BatchFormat) -> tuple[ModelBatch, Integers]:
        """Pack or pad the sequences into the model's inputs.

        Return those inputs, and the index of each of the sequences' tokens in this rank's flattened `input_ids`.
        """
        batch, places = self._lay_out_tokens(sequences, form)
        unshared = [within(row.get("images", []), row.get("shared", 0), row["source_size"]) for row in sequences]
        self.add_images(batch, unshared)
        if self.encoder.settings.router_aux_loss_coef:
            counted = places[:0] if sequences[0].get("is_idle") else places[places != ELSEWHERE]
            batch["token_weights"] = torch.tensor(np.bincount(counted, minlength=batch["inputs"]["input_ids"].numel()))
        return batch, places

    def add_images(self, batch: ModelBatch, by_row: list[list[RowImage]]) -> None:
        """Add the pixel values of the images in `by_row`, which lists each row's images, to the batch in place."""
        if (images := self.encoder.images) and any(by_row):
            batch["inputs"] |= images.token_types(batch["inputs"]["input_ids"])
            batch["pixels"] = images.pixels(by_row)

    def _lay_out_tokens(self, sequences: Sequence[Row], form: BatchFormat) -> tuple[ModelBatch, Integers]:
        tokens, shared = [row["input_ids"] for row in sequences], [row.get("shared", 0) for row in sequences]
        if not form.packs:
            inputs = padded_inputs(tokens, self.encoder.pad_id)
            return {"inputs": inputs}, np.flatnonzero(inputs["attention_mask"].numpy())
        if not (shard := form.sequence_shard):
            cached: list[Any] = [row.get("cached") for row in sequences]
            inputs, pack, places = lay_out(tokens, shared, cached)
            return {"inputs": inputs, "pack": pack}, places
        # Append a row of padding, so that the pack divides evenly among the sequence-parallel ranks.
        count = sum(map(len, tokens))
        filler = [self.encoder.pad_id] * ((sum(shared) - count) % shard.size)
        inputs, pack, places = lay_out([*tokens, filler], [*shared, 0])
        inputs = {name: shard.own_part(tensor) for name, tensor in inputs.items()}
        return {"inputs": inputs, "pack": pack}, shard.own_places(places[:count], inputs["input_ids"].shape[1])

    def _distinct_targets(self, places: Integers, labels: Integers) -> tuple[Tensor, Tensor, Integers, Integers]:
        """Merge duplicate target tokens, so that a prefix that several rows share gets its logits computed only once.

        Two targets are duplicates if they have the same position (`places`) and the same label. Return four arrays:

        - the position of each distinct target;
        - the label of each distinct target;
        - for each original target, the index of its distinct target;
        - for each distinct target, how many original targets it stands for.
        """
        vocabulary = self.encoder.vocabulary
        keys = (places * vocabulary + labels)[_learnt_here(places, labels)]
        distinct, picks, counts = np.unique(keys, return_inverse=True, return_counts=True)
        positions, targets = map(torch.tensor, np.divmod(distinct, vocabulary))
        return positions, targets, picks, counts


def _learnt_here(places: Integers, labels: Integers) -> NDArray[np.bool_]:
    """Return a mask of the tokens that have a label to predict, and that this rank computes.

    Under sequence parallelism, other ranks compute some of a micro-batch's tokens.
    """
    return np.asarray((labels != IGNORED) & (places != ELSEWHERE))
