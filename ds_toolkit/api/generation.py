"""The Python equivalent of `ds-toolkit generate`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from ds_toolkit.api.pool import WorkerPool
from ds_toolkit.data.sources.readers import listed_source
from ds_toolkit.generation.request import read_request


def generate(
    model_name_or_path: str | os.PathLike[str],
    prompts: str | Sequence[str | Mapping[str, Any]] | None = None,
    *,
    verbose: bool = True,
    **flags: Any,
) -> list[dict[str, Any]]:
    """Generate text from prompts, and return one dict for each generated text.

    Each dict has the prompt's columns, the text as `output`, and a `finish_reason`. `flags` are the flags of
    `ds-toolkit generate`, such as `devices=2`.

    With an `output_file`, the dicts are also written to that file, and repeating an interrupted call resumes it.
    """
    request, settings = read_request(flags | {"model_name_or_path": model_name_or_path})
    source = None
    if prompts is not None:
        listed = [prompts] if isinstance(prompts, str) else prompts
        source = listed_source("The prompts", [{"prompt": item} if isinstance(item, str) else item for item in listed])
    with closing(WorkerPool(settings.devices)) as pool:
        return list(pool.call("generate", settings, request, source, pool.scratch, verbose))
