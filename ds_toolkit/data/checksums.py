"""Computes checksums that fit an int64 column of an Arrow table."""

import xxhash


def signed_checksum(data: bytes) -> int:
    """Return a checksum in the range of int64.

    Checkpoints record a digest of these checksums, so changing this function would stop older runs from resuming.
    """
    return xxhash.xxh3_64_intdigest(data) - 2**63
