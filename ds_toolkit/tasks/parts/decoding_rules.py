"""Translate a generation config of transformers into the sampler's rules."""

import copy
from typing import Any

import torch
import transformers

from ds_toolkit.compat.transformers.generation import fill_generation_defaults
from ds_toolkit.ops.decoding.requests import Rules
from ds_toolkit.tokenize.decoder import end_tokens

# The logits warpers in transformers' order: the config key, the class, and the values that turn the warper off.
_WARPERS = (
    ("temperature", "TemperatureLogitsWarper", (1,)),
    ("top_h", "TopHLogitsWarper", ()),
    ("top_k", "TopKLogitsWarper", (0,)),
    ("top_p", "TopPLogitsWarper", (1,)),
    ("min_p", "MinPLogitsWarper", ()),
    ("typical_p", "TypicalLogitsWarper", (1,)),
    ("epsilon_cutoff", "EpsilonLogitsWarper", (0,)),
    ("eta_cutoff", "EtaLogitsWarper", (0,)),
)
WARPER_KEYS = tuple(name for name, _, _ in _WARPERS)
# The keys that the sampler honours, and those that have no effect on a search without beams.
_KNOWN_KEYS = {
    *WARPER_KEYS,
    *("do_sample", "repetition_penalty", "stop_strings", "eos_token_id", "max_new_tokens", "max_length"),
    *("bos_token_id", "pad_token_id", "length_penalty", "early_stopping", "use_cache", "cache_implementation"),
    *("output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"),
}


def completed_config(config: Any, model_config: Any) -> Any:
    """Return a copy of `config` whose unset fields are filled as `generate` does: from the model's, then by default."""
    config = copy.deepcopy(config)
    vars(config).update({key: value for key, value in vars(model_config).items() if getattr(config, key, None) is None})
    fill_generation_defaults(config)
    return config


def warpers_of(config: Any, device: torch.device) -> list[Any]:
    """Return the logits processors that shape the distribution from which a completed config samples."""
    return [
        getattr(transformers, kind)(value, **({"device": device} if name == "eta_cutoff" else {}))
        for name, kind, off in _WARPERS
        if config.do_sample and (value := getattr(config, name)) not in (None, *off)
    ]


def needs_generate(config: Any) -> bool:
    """Whether a completed config asks for something that only transformers' `generate` does, such as beam search."""
    usual = transformers.GenerationConfig()
    fill_generation_defaults(usual)
    return any(
        key not in _KNOWN_KEYS and value != getattr(usual, key, None) for key, value in config.to_diff_dict().items()
    )


def rules_of(config: Any, tokenizer: Any, device: torch.device) -> Rules:
    """Return the rules for a completed config for which `needs_generate` is false."""
    processors = warpers_of(config, device)
    if config.repetition_penalty != 1:
        processors.insert(0, transformers.RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty)))
    stops = transformers.StopStringCriteria(tokenizer, config.stop_strings) if config.stop_strings else None
    return Rules(end_tokens(config), processors=processors, is_greedy=not config.do_sample, stops=stops)
