"""Computes checksums that fit an int64 column of an Arrow table."""

import xxhash


def signed_checksum(data: bytes) -> int:
    """Return a checksum of `data` that fits in an int64.

    The algorithm must not change. A checkpoint stores a hash of its rows' checksums, so older runs could not resume.
    """
    return xxhash.xxh3_64_intdigest(data) - 2**63
