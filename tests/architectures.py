"""Writes docs/architectures.md: each architecture under each strategy, trained for real and held against one process.

`python -m tests.architectures mixtral gpt2` tries only those, and prints their rows. It fails if any cell is neither
exact nor refused.
"""

import json
import os
import re
import sys
import tempfile
import traceback
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import transformers

from tests.support import reference, tiny
from tests.support.ranks import read_json, toolkit, write_lines

_COEFFICIENT = 2.0
COLUMNS = {
    "single": {"strategy": "single"},
    "ddp": {"strategy": "ddp"},
    "zero2": {"strategy": "zero2"},
    "zero3": {},
    "pipeline": {"strategy": "pipeline"},
    "tp": {"strategy": "tp"},
    "QLoRA": {"load_in_4bit": True, "lora_rank": 4},
    "balancing": {"router_aux_loss_coef": _COEFFICIENT},
    "experts": {"strategy": "zero2", "expert_parallel": 2},
}
_FOR_MIXTURES = ("balancing", "experts")
_FAST_PATHS = {"chunked_loss": "chunked loss", "packed_rows": "packed", "shared_prefixes": "prefixes"}
# Every weight is sharded, and released after each use.
_ZERO_3 = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
_GENERAL = {
    r" \(.*?\)": "",
    "^A job cannot have both tensor parallelism.*?:": "It cannot run tensor-parallel:",
    r"^(\w+(For\w+|Model)|A \w+ model)\b": "It",
    "^This model's experts": "Its experts",
    r"\S+ lies between": "a weight lies between",
    "needs .*, and only": "needs other kinds of shards, and only",
}
_INTRODUCTION = """# What works with which architecture

This table shows which strategies and features work with each model architecture. `make architectures` writes this page
from real training runs on CPU ranks, with transformers {version}. Each cell is a run of six steps on a tiny model with
random weights. The `single` column uses one rank, and the other columns use two.

- **yes** means that the run's losses, gradient norms and final weights match one plain PyTorch process to within 1e-4.
  That process gives a gradient of zeros to an [expert that gets no token](experts.md#experts-that-get-no-token).
- **A number** means that the run is refused. The numbered list under the table gives the reason.

| Column | Meaning |
| --- | --- |
| `single` to `tp` | the [strategy](strategies.md) of that name |
| `QLoRA` | LoRA with the default target modules on [a 4-bit base model](quantisation.md), under ZeRO-3 |
| `balancing` | [the balancing loss](experts.md#the-balancing-loss) of a mixture of experts, under ZeRO-3 |
| `experts` | `--expert_parallel 2`, under ZeRO-2 |
| `chunked loss`, `packed`, `prefixes` | whether `single`, `zero3` and `pipeline` used that [fast path] |
| `plan` | whether the [planner](planner.md) could make a plan for the `single` run |

A model trains to the same result with or without a fast path. An architecture that is not in the table goes through
the same [checks at start-up](checks.md) as those that are.

[fast path]: gpus.md#fast-paths
"""


def train(kind, column, folder):
    """Train one cell, and hold it against the reference. Returns run.json, or the reason for which it is refused."""
    model, output, flags = folder / kind, folder / f"{kind}-{column}", COLUMNS[column]
    if not model.exists():
        tiny.model(kind).save_pretrained(model)
    (folder / "zero3.json").write_text(json.dumps({"zero_optimization": _ZERO_3}))
    rows = tiny.token_rows(kind) if "decoder_start_token_id" in tiny.KINDS[kind] else tiny.tree_rows()
    values = reference.RECIPE | flags | {"model_name_or_path": model, "output_dir": output}
    values |= {"train_file": write_lines(folder / "rows.jsonl", rows), "per_device_train_batch_size": 2}
    values |= {} if "strategy" in flags else {"deepspeed": folder / "zero3.json"}
    result = toolkit("train", ranks=1 if column == "single" else 2, plans=column == "single", **values)
    if result.status == 2:
        result.refused()
        return result.err.partition("error: ")[2].strip()
    result.succeeded()
    if column == "QLoRA":
        base, adapter = partial(reference.rounded_to_4_bits, model), read_json(output / "adapter_config.json")
        # Where peft's own default would fail or wrap a router, ours lists the layers.
        is_listed = not adapter["target_parameters"]
        adapted = reference.with_lora(base(), 4, **{"target_modules": adapter["target_modules"]} if is_listed else {})
        reference.assert_same_adapter(output, adapted, base(), rows)
    else:
        plain = tiny.load(model)
        loss = reference.balanced_loss(plain, _COEFFICIENT)[0] if column == "balancing" else None
        reference.assert_same_training(output, model, rows, model=plain, loss=loss)
    return read_json(output / "run.json")


def _general(reason):
    """The cause alone, without what is particular to one model."""
    cause = re.split(r"\. (?=[A-Z])", reason)[0].rstrip(".")
    for particular, general in _GENERAL.items():
        cause = re.sub(particular, general, cause)
    return cause


def main(kinds):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    header = ["architecture", *COLUMNS, *_FAST_PATHS.values(), "plan"]
    lines, reasons = [header, ["---"] * len(header)], {}

    def refusal(reason):
        return str(reasons.setdefault(reason, len(reasons) + 1))

    # DeepSpeed logs to the standard output that it finds when it is imported, which would be the page.
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        os.environ["HF_DATASETS_CACHE"] = folder
        for kind in kinds or sorted(tiny.KINDS):
            is_mixture = any(".experts." in name for name, _ in tiny.model(kind).named_parameters())
            cells, last = [], [""] * (len(_FAST_PATHS) + 1)
            for column in COLUMNS:
                try:
                    outcome = train(kind, column, Path(folder)) if is_mixture or column not in _FOR_MIXTURES else None
                except Exception:
                    print(f"{kind} under {column}:\n{traceback.format_exc()}", file=sys.stderr)
                    cells.append("FAILED")
                    continue
                cells.append("" if outcome is None else refusal(_general(outcome)) if type(outcome) is str else "yes")
                if column == "single" and type(outcome) is dict:
                    taken = [*(outcome["fast_paths"][path] for path in _FAST_PATHS), outcome["plan"]]
                    last = ["yes" if each else "no" for each in taken]
                elif column in ("zero3", "pipeline") and type(outcome) is dict:
                    for place, path in enumerate(_FAST_PATHS):
                        last[place] = last[place] if outcome["fast_paths"][path] else "no"
            lines.append([kind, *cells, *last])
            print(*lines[-1], file=sys.stderr)
    print(_INTRODUCTION.format(version=transformers.__version__))
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n", end="\n\n")
    print(*(f"{number}. {reason}." for reason, number in reasons.items()), sep="\n")
    return int(any("FAILED" in line for line in lines))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
