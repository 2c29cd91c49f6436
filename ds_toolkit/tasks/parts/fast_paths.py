"""The optimisations that are exact for one model. The start-up checks find them, and the planner predicts them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ds_toolkit.ops.loss.logit_transform import LogitOperation

NOT_PACKED = "rows are not packed"


@dataclass(frozen=True)
class FastPaths:
    """What the start-up checks found. The default value has every fast path off."""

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
        """Return a copy in which this fast path is off for this reason, or on if the reason is None."""
        return replace(self, disabled_reasons={**self.disabled_reasons, name: reason})

    @property
    def packs(self) -> bool:
        return self.is_on("packed_rows")

    def shares(self, training: bool) -> bool:
        """Whether a prefix that several rows have in common is computed once."""
        return self.packs and self.is_on("shared_prefixes") and not (training and self.is_noisy)
