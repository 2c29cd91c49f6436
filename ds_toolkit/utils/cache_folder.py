"""Locate the toolkit's caches on disk.

The caches are inside the cache folder of the `datasets` library, so setting HF_DATASETS_CACHE moves them too.
"""

from pathlib import Path
from typing import Literal

import datasets


def cache_folder(
    kind: Literal["rows", "images", "clips", "traces", "references", "checksums", "checks", "downloads"],
) -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE) / f"ds_toolkit-{kind}"
