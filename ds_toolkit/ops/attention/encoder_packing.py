"""Pack a classifier's rows for an encoder of BERT's family, so that its blocks compute no padding.

The rows form one sequence, and attention runs on bands of rows, as it does for an encoder-decoder. Such a classifier
reads only a row's first token. So the output of the last block is cut down to the first token of each row, which the
model's head takes for a batch of rows with one token each.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.masking_utils import bidirectional_mask_function

from ds_toolkit.compat.transformers.attention import attention_implementation
from ds_toolkit.models.inspect.blocks import stacks_of
from ds_toolkit.models.load.build import base_model
from ds_toolkit.ops.attention.paired_packing import BAND_FILL, Band, PairedRows, UnpackableError

# By device type: a further band must save at least this many tokens of padding, to be worth its kernel launches.
BAND_COST = {"cpu": 0, "cuda": 1024}


class EncoderPack(NamedTuple):
    """Where the rows of a classifier's micro-batch lie in their packed sequence, which has the longest row first."""

    lengths: list[int]
    # (tokens,): each token's index in its row.
    positions: Tensor
    # (rows,): the index of each row's first token, in the order in which the rows were given.
    first_tokens: Tensor


def encoder_packing_disabled_reason(model: Any) -> str | None:
    """Return why this classifier's rows cannot be packed, or None if it is worth testing them."""
    if _position_table(model) is None or model.config.is_encoder_decoder or getattr(model.config, "is_decoder", False):
        return "the classifier is not an encoder with a table of positions, as BERT is"
    if not (implementation := attention_implementation(model)).startswith("sdpa"):
        return f"its {implementation} attention cannot be run row by row"
    return None


def _position_table(model: Any) -> nn.Embedding | None:
    embeddings = getattr(base_model(model).base_model, "embeddings", None)
    table = getattr(embeddings, "position_embeddings", None)
    return table if isinstance(table, nn.Embedding) else None


def pack_rows(columns: dict[str, list[list[int]]]) -> tuple[dict[str, Tensor], EncoderPack]:
    """Concatenate the rows of each input, such as "input_ids". Return the inputs, each (1, tokens), and their pack."""
    lengths = np.array([*map(len, columns["input_ids"])])
    order = (-lengths).argsort(kind="stable")
    starts = lengths[order].cumsum() - lengths[order]
    inputs = {name: torch.tensor([[value for row in order for value in rows[row]]]) for name, rows in columns.items()}
    positions = np.concatenate([*map(np.arange, lengths[order])])
    return inputs, EncoderPack(lengths[order].tolist(), torch.tensor(positions), torch.tensor(starts[order.argsort()]))


def position_ids(model: Any, input_ids: Tensor, pack: EncoderPack) -> Tensor:
    """Return the position ids, as (1, tokens), that the model would give each packed row if that row ran alone."""
    positions, table = pack.positions.to(input_ids.device), _position_table(model)
    if table is None or table.padding_idx is None:
        return positions[None]
    # RoBERTa counts from its padding token's id plus one, and does not count that token, even inside a text.
    is_counted = (input_ids[0] != table.padding_idx).long()
    counted = is_counted.cumsum(0)
    row_starts = torch.arange(len(positions), device=positions.device) - positions
    in_row = counted - (counted - is_counted).index_select(0, row_starts)
    return (in_row * is_counted + table.padding_idx)[None]


def cut_into_bands(lengths: list[int], device_type: str) -> list[list[int]]:
    """Divide rows of these lengths, longest first, into the bands that each go through one attention call."""
    bands = [lengths[:1]]
    for index, length in enumerate(lengths[1:], 1):
        longest = bands[-1][0]
        saved_padding = (longest - length) * (len(lengths) - index)
        if length <= BAND_FILL[device_type] * longest and saved_padding >= BAND_COST[device_type]:
            bands.append([])
        bands[-1].append(length)
    return bands


def encoder_rows(pack: EncoderPack, request: dict[str, Any]) -> PairedRows:
    """Return the rows' boundaries, which the layers get in place of the mask that transformers asks for."""
    if request["mask_function"] is not bidirectional_mask_function:
        raise UnpackableError("the model's mask is not a full one")
    device = torch.device(request["device"])
    bands = [Band.of(band, device) for band in cut_into_bands(pack.lengths, "cpu" if device.type == "cpu" else "cuda")]
    return PairedRows(bands, bands, is_causal=False, longest_query=pack.lengths[0])


@contextmanager
def keeping_first_tokens(model: Any, pack: EncoderPack) -> Iterator[None]:
    """Inside the `with` block, cut the encoder's output from (1, tokens, width) to (rows, 1, width)."""
    body = base_model(model).base_model
    encoder = body.get_submodule(next(iter(stacks_of(body))).rpartition(".")[0])

    def cut(_encoder: nn.Module, _inputs: Any, output: Any) -> None:
        states = output.last_hidden_state
        output.last_hidden_state = states[0].index_select(0, pack.first_tokens.to(states.device))[:, None]

    with encoder.register_forward_hook(cut):
        yield
