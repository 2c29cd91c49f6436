"""The checksum that a table of rows can hold."""

import xxhash


def signed_checksum(data: bytes) -> int:
    """A checksum in the range of a column of int64. A run's digest covers it, so a change would stop resuming."""
    return xxhash.xxh3_64_intdigest(data) - 2**63
