"""Import, once in the fork server, the modules that each forked rank of a test would otherwise import itself."""

import gc
import importlib.util

# Imports create many objects and almost no garbage, so collecting during them only costs time.
gc.disable()
try:
    for module in (
        # First, because it sets the environment variables that torch reads on import.
        "ds_toolkit.bench.preload",
        "tests.support.ranks",
        "tests.support.fault_injection",
        "sentence_transformers",
        "deepspeed.module_inject.auto_ep_layer",
        *(["bitsandbytes"] if importlib.util.find_spec("bitsandbytes") else []),
        *(f"transformers.models.{kind}.modeling_{kind}" for kind in ("bert", "lfm2", "llava", "mixtral", "qwen3_moe")),
    ):
        importlib.import_module(module)
finally:
    gc.freeze()
    gc.enable()
