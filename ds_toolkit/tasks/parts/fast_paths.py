"""Defines `FastPaths`, which says which optimisations, such as packing, leave a model's results unchanged.

The start-up checks find that out by running the model. The planner predicts it without loading any weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ds_toolkit.ops.loss.logit_transform import LogitOperation

NOT_PACKED = "rows are not packed"


@dataclass(frozen=True)
class FastPaths:
    """Says which optimisations ("fast paths"), such as packing or a chunked loss, can be used with a model.

    The start-up checks fill it in. By default every fast path is off.
    """

    # For each fast path that was checked: why it is off, or None if it is on.
    disabled_reasons: Mapping[str, str | None] = field(default_factory=dict)
    # What the model does to its head's output to get logits. None if the loss cannot be computed in chunks.
    logit_transform: list[LogitOperation] | None = None
    # Whether training passes draw random numbers, as dropout does. If so, rows that share a prefix would also share
    # that prefix's random numbers.
    is_noisy: bool = False
    # A row longer than this changes the outputs for the other rows in its batch, so it must run alone.
    isolation_length: int | None = None
    # The longest row and the largest pack, in tokens, that the checks have tried.
    checked_length: int = 0
    checked_tokens: int = 0

    def is_on(self, name: str) -> bool:
        return self.disabled_reasons.get(name, "not checked") is None

    def with_reason(self, name: str, reason: str | None) -> "FastPaths":
        """Return a copy with the optimisation `name` turned off for `reason`, or turned on if `reason` is None."""
        return replace(self, disabled_reasons={**self.disabled_reasons, name: reason})

    @property
    def packs(self) -> bool:
        return self.is_on("packed_rows")

    @property
    def shares_cache(self) -> bool:
        """Whether text is generated on the sampler's shared cache, instead of by transformers' `generate`."""
        return self.packs and self.is_on("shared_cache")

    def shares(self, training: bool) -> bool:
        """Whether a prefix that several rows have in common is computed only once, instead of once per row."""
        return self.packs and self.is_on("shared_prefixes") and not (training and self.is_noisy)
