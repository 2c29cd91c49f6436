"""What the tasks share that lay rows end to end: the checks that a model keeps them apart."""

import logging
from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from ds_toolkit.batching.steps import Batch
from ds_toolkit.checks.probe import Probe
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.records import Source
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.attention.packing import disable_packing, enable_packing, known_lack, rows_of
from ds_toolkit.ops.attention.ulysses import SequenceShard, splitting_error
from ds_toolkit.tasks.base import Obstacles
from ds_toolkit.tasks.length_checks import depends_on_place
from ds_toolkit.tasks.text import TextTask
from ds_toolkit.tokenize.images import Pixels

logger = logging.getLogger(__name__)

NOT_PACKED = "rows are not packed"
_PLACE_PROBE = 64


class PackedTask(TextTask):
    """A task that packs its rows where that is exact."""

    can_pack = True

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        super().__init__(source, settings)
        self._most_tokens_verified = 0
        self.obstacles["shared_prefixes"] = "an encoder's tokens see those after them"
        self.attention_obstacles: set[str] = set()

    def model_inputs(self, batch: Batch) -> dict[str, Any]:
        inputs = {name: tensor.to(self.device) for name, tensor in batch["inputs"].items()}
        return inputs | self.pixel_inputs(batch.get("pixels")) | {"use_cache": False}

    def pixel_inputs(self, pixels: Pixels | None) -> dict[str, Tensor]:
        return pixels.on(self.device, self.model.get_input_embeddings().weight.dtype) if pixels else {}

    def shard_of(self, batch: Batch) -> SequenceShard | None:
        """This rank's place among those that split the batch, if they do. Only the checks at start-up pad rows then."""
        return self.sequence_shard if "pack" in batch else None

    def attending(self, batch: Batch) -> AbstractContextManager[None]:
        """A context in which the model knows where this batch's rows lie."""
        return rows_of(self.model, batch.get("pack"), self.attention_obstacles, self.shard_of(batch))

    def over_all_tokens(self, batch: Batch, sums: Tensor) -> Tensor:
        """Sums over a whole micro-batch, from those over this rank's tokens of it."""
        shard = self.shard_of(batch)
        return shard.total(sums) if shard else sums

    def verify_packing(self, obstacle: str | None = None) -> None:
        """Pack rows from now on, if the model keeps them apart and there is no other obstacle."""
        obstacle = obstacle or enable_packing(self.model)
        self.packs = obstacle is None
        try:
            obstacle = obstacle or self._packing_fault()
        except Exception as error:
            if not (obstacle := known_lack(error)):
                raise
        self.set_packing(obstacle)

    @abstractmethod
    def _packing_fault(self) -> str | None: ...

    def _fault_among(self, packed: Probe, repacked: Probe, alone: Probe) -> str | None:
        """Compare what the model makes of a row after one row, after another of the same length, and alone."""
        if not self.comparison.is_independent(packed, repacked):
            return "packed rows would see each other"
        if not self.comparison.agree(packed, alone):
            return "a packed row would not get its own positions"
        return None

    def verify_lengths(self, longest: int, tokens: int) -> None:
        super().verify_lengths(longest, tokens)
        if self.packs and tokens > self._most_tokens_verified:
            self._most_tokens_verified = tokens
            length = max(2, min(_PLACE_PROBE, self.isolation_length or longest))
            row = self.probe_row(length)
            count = max(2, -(-tokens // (row["source_size"] + row["target_size"])))
            # Llama 4's scale grows so slowly that the noise of half precision could hide it.
            is_known = self.settings.is_rounded_coarsely and self.scales_by_place(tokens)
            if is_known or depends_on_place(self.comparison, self.probe_states, length, count):
                self.set_packing("a row's result would depend on its place in a long pack")

    def scales_by_place(self, tokens: int) -> bool:
        """Whether the config says that the model scales some of so many tokens by their index in its input."""
        config = self.source.config.get_text_config()
        return bool(getattr(config, "attn_temperature_tuning", False) and tokens >= config.floor_scale)

    def set_packing(self, obstacle: str | None) -> None:
        if obstacle and self.sequence_shard:
            raise splitting_error(obstacle)
        self.packs, self.obstacles["packed_rows"] = obstacle is None, obstacle
        if obstacle:
            disable_packing(self.model)
            logger.info(f"Rows are length-sorted and padded, not packed: {obstacle}.")

    def fast_paths(self) -> Obstacles:
        attention = "; ".join(sorted(self.attention_obstacles)) if self.packs else NOT_PACKED
        return self.obstacles | {"packed_attention": attention or None}
