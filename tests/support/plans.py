"""Helpers for tests of `ds-toolkit plan`."""

import json

from ds_toolkit.bench.suite import SUITES

LLAMA = SUITES / "models" / "llama-350m.json"


def best(result):
    return json.loads(result.succeeded().out)["candidates"][0]
