"""Defines the types of micro-batches. A collator builds a micro-batch from rows, and an objective computes its loss."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

from torch import Tensor
from typing_extensions import TypeVar

from ds_toolkit.ops.attention.ulysses import SequenceShard
from ds_toolkit.tokenize.images import Pixels

# A micro-batch of any task. Engines only move it to the device and hand it to the objective.
Batch = Mapping[str, Any]
B = TypeVar("B", bound=Batch, default=Any)


class BatchFormat(NamedTuple):
    """Tells a collator how to build this rank's micro-batches, such as whether to pack or to pad the rows."""

    # Whether rows lie end to end in one sequence. Otherwise they are padded to the longest.
    packs: bool = False
    # Under --sequence_parallel: which part of each pack this rank computes.
    sequence_shard: SequenceShard | None = None
    # Whether every batch needs an image, since all ranks must run the vision tower together.
    needs_image: bool = False


class ModelBatch(TypedDict):
    """The inputs of one forward pass."""

    # The model's keyword arguments. Each is (rows, length) when padded, and (1, tokens) when packed.
    inputs: dict[str, Tensor]
    # Where each row lies in a packed batch: a `Pack`, an encoder-decoder's `PairedPack`, or an `EncoderPack`.
    pack: NotRequired[Any]
    pixels: NotRequired[Pixels]
    # (tokens,), for the balancing loss: how many rows pass through each position of the flattened input. Padding has 0.
    token_weights: NotRequired[Tensor]
    # For an encoder-decoder: the padded labels (rows, target length), from which the decoder's inputs are made, and
    # the token that pads those inputs. In a packed batch, `unpadded` (target tokens,) indexes the real ones.
    decoder_labels: NotRequired[Tensor]
    pad_id: NotRequired[int]
    unpadded: NotRequired[Tensor]


class TokenBatch(ModelBatch):
    """A language model's micro-batch: its inputs, plus the target tokens and the positions that predict them."""

    # (targets,): each target's index in the flattened input, and the token to predict there.
    positions: Tensor
    targets: Tensor
    # (targets,): how many rows share each target. It is absent if no target is shared.
    counts: NotRequired[Tensor]


class AnswerBatch(TokenBatch):
    """A micro-batch for a loss on answers' log-probabilities, as in DPO. It maps each target token to its answer."""

    # (learnt tokens,): each token's index in `targets`, and the number of the sequence that it belongs to.
    picks: Tensor
    owners: Tensor


def with_terms(batch: B, terms: Batch) -> B:
    """Return a copy of the batch with the entries of `terms` added. The batch's `TypedDict` must declare their keys."""
    return cast(B, {**batch, **terms})


def first_targets(batch: B, count: int) -> B:
    """Return a copy of a batch with the same inputs, but with the loss limited to its first `count` target tokens."""
    names = batch.keys() & {"positions", "targets", "counts", "teacher_states"}
    return with_terms(batch, {name: batch[name][:count].clone() for name in names})
