"""The families of models whose blocks are compiled, and whose decoding runs as CUDA graphs, without being asked.

Each is a dense decoder whose block is a pure function of its inputs, and never reads a tensor's value on the host.
The tests marked `gpu` try both optimisations on each family. Add a family only if those tests pass on a GPU.
"""

from typing import Any

PLAIN_DECODERS = ("gemma3_text", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")


def is_plain_decoder(config: Any) -> bool:
    # A model's own code may give a different architecture the same type.
    return config.model_type in PLAIN_DECODERS and type(config).__module__.startswith("transformers.")
