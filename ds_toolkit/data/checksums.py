"""Computes checksums that fit an int64 column of an Arrow table."""

import xxhash


def signed_checksum(data: bytes) -> int:
    """Return a checksum of `data` that fits in an int64.

    The algorithm must not change, because checkpoints identify their training data by these checksums. With another
    algorithm, a run could not resume from an existing checkpoint.
    """
    return xxhash.xxh3_64_intdigest(data) - 2**63
