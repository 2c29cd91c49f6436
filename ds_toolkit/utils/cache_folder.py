"""Where the toolkit's caches lie: beside those of `datasets`, so that HF_DATASETS_CACHE moves them all."""

from pathlib import Path
from typing import Literal

import datasets


def cache_folder(kind: Literal["rows", "images", "traces", "references", "checksums"]) -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE) / f"ds_toolkit-{kind}"
