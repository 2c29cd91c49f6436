"""Keeping transformers from waiting for the GPU at the start of every packed forward pass."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from transformers import masking_utils


def without_search_for_rows() -> AbstractContextManager[Any]:
    """Skip the search for rows in `position_ids`, which reads its answer back from the device.

    Mask functions then describe one row, counted from its start.
    """
    return patch.object(masking_utils, "find_packed_sequence_indices", lambda _positions: None)
