"""Read and check the options of `generate` and `chat`. This module does not import torch."""

from dataclasses import dataclass, field
from typing import Any

from ds_toolkit.config.facts import Fact, flag, flags_of, require_in_range
from ds_toolkit.config.guesses import guess
from ds_toolkit.config.parsing import convert, typed_values
from ds_toolkit.config.settings import Settings, flags_with
from ds_toolkit.errors import UserError

# These options have transformers' names. An option that is not given comes from the model's generation config.
SAMPLING: dict[str, Any] = dict.fromkeys(
    ("temperature", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"), float
) | {"top_k": int}
SEARCH: dict[str, Any] = SAMPLING | {
    "do_sample": bool,
    "num_beams": int,
    "max_new_tokens": int,
    "min_new_tokens": int,
    "repetition_penalty": float,
    "no_repeat_ngram_size": int,
    "length_penalty": float,
    "early_stopping": bool,
    "stop_strings": list[str],
}
# The flags of `train` that `generate` takes too, with the same meaning.
SHARED = flags_with(Fact.GENERATE)
_ALIASES = {"num_return_sequences": "num_samples", "per_device_eval_batch_size": "batch_size"}
_STRATEGIES = (None, "auto", "single", "ddp", "mp", "pipeline", "zero3")


@dataclass(frozen=True)
class Request:
    """The options of `generate` that `train` does not have."""

    input_file: str | None = flag(None, "a file of prompts; without any prompt, the model starts from its start token")
    prompt: str | None = flag(None, "one prompt, instead of a file; without --output_file its outputs are printed")
    output_file: str | None = flag(None, "a new JSON Lines file: each input row, with `output` and `finish_reason`")
    num_samples: int = flag(1, "outputs for each prompt", at_least=1)
    unique: bool = flag(False, "drop a prompt's duplicate outputs, and sample replacements")
    max_draws: int = flag(4, "with --unique: the most samples for a prompt, as a multiple of --num_samples", at_least=1)
    batch_size: int = flag(
        16, "sequences that a device generates at once; if unset, a GPU takes 64 and long prompts fewer", at_least=1
    )
    allow_changes: bool = flag(False, "finish an interrupted job although its prompts now give other tokens")
    search: dict[str, Any] = field(default_factory=dict)


OPTIONS = flags_of(Request)
TYPES = {name: option.type for name, option in OPTIONS.items()} | SEARCH
FLAGS = (*TYPES, *_ALIASES, *SHARED)


def read_request(flags: dict[str, Any]) -> tuple[Request, Settings]:
    """Split the flags into a request and the settings that are shared with `train`, and check both."""
    for name in flags:
        if name not in FLAGS:
            raise UserError(f"`generate` has no setting {name!r}.{guess(name, FLAGS)}")
    flags = {_ALIASES.get(name, name): value for name, value in flags.items() if value is not None}
    options = {name: convert(name, value, TYPES[name]) for name, value in flags.items() if name in TYPES}
    search = {name: options.pop(name) for name in SEARCH if name in options}
    request = Request(**options, search=search)
    _check(request, options)
    shared = typed_values({name: value for name, value in flags.items() if name in SHARED}) | {"do_train": False}
    if not shared.get("model_name_or_path"):
        raise UserError("Name the model with --model_name_or_path.")
    if shared.get("strategy") not in _STRATEGIES:
        raise UserError(f"--strategy {shared['strategy']} is for training. Drop it, or use mp, pipeline or zero3.")
    if "max_new_tokens" in search:
        shared["generation_max_length"] = search["max_new_tokens"]
    if "batch_size" in options:
        shared["per_device_eval_batch_size"] = request.batch_size
    return request, Settings.of(shared).updated({"per_device_eval_batch_size": request.batch_size})


def _check(request: Request, given: dict[str, Any]) -> None:
    search = request.search
    counts = dict.fromkeys(("num_beams", "max_new_tokens"), flag(None, "", at_least=1))
    require_in_range({name: search.get(name) for name in counts} | given, counts | OPTIONS)
    for name in ("temperature", "repetition_penalty"):
        if not search.get(name, 1) > 0:
            hint = " For the likeliest tokens, use --do_sample false." if name == "temperature" else ""
            raise UserError(f"--{name} is {search[name]}. Give a number above 0.{hint}")
    if request.input_file and request.prompt is not None:
        raise UserError("--input_file and --prompt exclude each other. Give one of them.")
    if request.allow_changes and not request.output_file:
        raise UserError("--allow_changes does nothing without the --output_file of an interrupted job. Add or drop it.")
    if "max_draws" in given and not request.unique:
        raise UserError("--max_draws does nothing without --unique. Add that, or drop --max_draws.")
    if search.get("do_sample") is False and (idle := sorted(search.keys() & SAMPLING.keys())):
        raise UserError(f"--{idle[0]} does nothing without sampling. Drop it, or drop --do_sample false.")
