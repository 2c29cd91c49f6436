"""Run `ds-toolkit sweep`."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from ds_toolkit.checkpoints import output_folder
from ds_toolkit.cli.flags import Parser, named_task, read_flags, settings_from, settings_parser
from ds_toolkit.config import defaults
from ds_toolkit.config.scores import is_lower_better
from ds_toolkit.config.settings import Settings, listed
from ds_toolkit.distributed import launch
from ds_toolkit.errors import UserError, require_extra
from ds_toolkit.report.screen import Screen
from ds_toolkit.sweep.space import Space, as_arguments, split_arguments
from ds_toolkit.utils import notices
from ds_toolkit.utils.files import checksum, existing_paths, expanded

if TYPE_CHECKING:
    from ds_toolkit.sweep.sweep import Sweep

# The rates to try if no flag is searched: half a decade apart. An adapter needs about ten times a whole model's rate,
# and preference training and GRPO need far lower rates than supervised training. So a sweep starts with some of them.
_RATES = ("1e-7", "3e-7", "1e-6", "3e-6", "1e-5", "3e-5", "1e-4", "3e-4", "1e-3", "3e-3", "1e-2", "3e-2")
_RATE_COUNT, _LOW_RATE_TASKS = 7, ("dpo", "kto", "orpo", "simpo", "grpo")
_TRIALS_IN_A_RANGE, _EVALUATIONS, _COMPARED_TRIALS = 10, 8, 3
_OF_ONE_RUN = ("resume_from_checkpoint", "replace_run", "push_to_hub", "dry_run")
# The flags that the closing comparison takes over from the trials.
_FOR_COMPARE = (
    *("devices", "use_cpu", "bf16", "fp16", "trust_remote_code", "metrics", "max_eval_samples", "sample_rows"),
    *("generation_max_length", "generation_num_beams", "per_device_eval_batch_size", "prediction_loss_only"),
    *("predict_with_generate", "max_length", "long_rows", "seed", "data_seed"),
    *("strategy", "deepspeed", "load_in_4bit"),
)


def _parser() -> Parser:
    parser = settings_parser("sweep")
    text = (
        f"the number of trials (default: every combination of the listed values, or {_TRIALS_IN_A_RANGE} with a range)"
    )
    parser.add_argument("--trials", type=int, metavar="N", help=text)
    return parser


def sweep(arguments: list[str]) -> int:
    space, shared = split_arguments(arguments, named_task(arguments))
    flags = read_flags(_parser(), "sweep", shared)
    count, wants_json = flags.pop("trials", None), flags.pop("json", False)
    # Check each value now, so that a mistake does not wait for its trial.
    for choice in space.corners():
        with notices.held():
            settings = settings_from(deepcopy(flags) | choice)
            _require_sweepable(defaults.complete(settings, trains=True), space)
    require_extra("optuna", "sweep", "`sweep`")
    from ds_toolkit.sweep.sweep import Sweep

    first_rates = [] if space.flags else _learning_rates(settings)
    space = space if space.flags else Space({"learning_rate": list(_RATES)})
    metric = settings.value("metric_for_best_model") or ("reward" if settings.has_rewards else "loss")
    is_greater = settings.value("greater_is_better")
    if is_greater is None:
        is_greater = not is_lower_better(metric)
    shared = _for_every_trial(shared, settings)
    inputs = _inputs_checksum(settings, space)
    planned = Sweep(Path(), space, shared, inputs, metric.removeprefix("eval_"), is_greater, settings.seed, first_rates)
    # Leave through the `with` blocks, which let the running trial save a checkpoint.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with ExitStack() as cleanup:
        cleanup.enter_context(redirect_stdout(sys.stderr if wants_json else sys.stdout))
        screen = Screen(is_main=True)
        cleanup.enter_context(notices.shown(screen.notice))
        count = _trial_count(count, space)
        folder = expanded(settings.output_dir) if settings.output_dir else _default_folder(planned)
        cleanup.enter_context(output_folder.held(folder))
        result = _carry_out(replace(planned, folder=folder), count, settings, screen)
    if wants_json:
        print(json.dumps(result, indent=2))
    return 0


def _require_sweepable(settings: Settings, space: Space) -> None:
    deciding = space.flags.keys() & {"max_train_samples", *(["seed"] if settings.data_seed is None else [])}
    if settings.validation_split and deciding:
        raise UserError(
            f"With --validation_split, each --{min(deciding)} would hold out other rows. Give --validation_file."
        )
    if launch.current_rank_info().size > 1:
        raise UserError("`sweep` starts each trial's ranks itself. Run it without a launcher, and give --devices.")
    if given := [name for name in _OF_ONE_RUN if settings.value(name)]:
        raise UserError(f"--{given[0]} is for a single run. Drop it. A sweep goes on by itself when it is run again.")
    has_rows = settings.validation_file or settings.validation_split or settings.dataset_name or settings.data_dir
    if not (settings.do_train and has_rows) or settings.do_eval is False or settings.value("eval_strategy") == "no":
        raise UserError(
            "A sweep ranks its trials by evaluating them. Give --train_file, and --validation_file or "
            "--validation_split."
        )


def _inputs_checksum(settings: Settings, space: Space) -> str:
    """Return a checksum of the flags that all trials share, including those of a settings file, and of the data."""
    shared = sorted(settings.given - {"output_dir", *space.flags})
    digest = xxhash.xxh3_128(repr([(name, settings.value(name)) for name in shared]).encode())
    # A streamed corpus may be too large to read. Each trial checks its files' names and sizes when it resumes.
    for flag in ("validation_file",) if settings.streaming else ("train_file", "validation_file", "data_dir"):
        for path in (path for name in listed(getattr(settings, flag)) for path in existing_paths(name, f"--{flag}")):
            for file in sorted(filter(Path.is_file, (path, *path.rglob("*")))):
                digest.update(checksum(file).encode())
    return digest.hexdigest()


def _learning_rates(settings: Settings) -> list[str]:
    if "learning_rate" in settings.given:
        raise UserError(
            "There is nothing to search. Give a flag several values or a range, such as --learning_rate 1e-5..1e-3, or "
            "drop --learning_rate to have it found."
        )
    is_low = settings.task in _LOW_RATE_TASKS or settings.has_rewards
    first = (0 if is_low else 3) + (2 if settings.lora_rank else 0)
    return list(_RATES[first : first + _RATE_COUNT])


def _trial_count(given: int | None, space: Space) -> int:
    if given is not None and given < 1:
        raise UserError(f"--trials is {given}. Give a number of at least 1.")
    return min(given or len(space.grid), len(space.grid)) if space.grid else given or _TRIALS_IN_A_RANGE


def _for_every_trial(shared: list[str], settings: Settings) -> list[str]:
    """Return the command line without the sweep's own flags, and with evaluations by which to stop weak trials."""
    kept, words = [], iter(shared)
    for word in words:
        name, has_value, _ = word.replace("-", "_").partition("=")
        if name in ("__trials", "__output_dir") and not has_value:
            next(words)
        elif name not in ("__trials", "__output_dir", "__json"):
            kept.append(word)
    if "eval_strategy" in settings.given:
        return kept
    # The best model is loaded from a checkpoint, so checkpoints and evaluations must then fall on the same steps.
    keeps_best = settings.value("load_best_model_at_end") or settings.early_stopping_patience
    if keeps_best and settings.value("save_strategy") == "epoch":
        return [*kept, "--eval_strategy=epoch"]
    every = settings.value("eval_steps") or (keeps_best and settings.value("save_steps")) or 1 / _EVALUATIONS
    unset = {"eval_steps", *(["save_steps"] if keeps_best else [])} - settings.given
    return [*kept, "--eval_strategy=steps", *(f"--{name}={every}" for name in sorted(unset))]


def _default_folder(planned: "Sweep") -> Path:
    """Return the folder of an unfinished sweep with the same flags, or else a new one."""
    unfinished = (path for path in sorted(output_folder.RUNS.glob("sweep-*")) if not (path / "best").exists())
    return next(filter(planned.is_in, unfinished), None) or output_folder.new_folder("sweep")


def _carry_out(planned: "Sweep", count: int, settings: Settings, screen: Screen) -> dict[str, Any]:
    folder = planned.folder
    planned.load()
    screen.facts({"sweep": f"the trials are in {folder}, and are ranked by {planned.metric} on the validation rows"})
    try:
        planned.run(count, screen)
    except UserError:
        if all(trial.status == "running" and not trial.steps for trial in planned.trials):
            # The flags were refused before anything was trained, so the folder is left free for the corrected ones.
            for path in [*folder.glob("trial-*.log"), folder / "sweep.json"]:
                path.unlink()
        raise
    best, link = planned.finished()[0], folder / "best"
    link.unlink(missing_ok=True)
    link.symlink_to(best.folder)
    command = shlex.join(["ds-toolkit", "train", *planned.shared, *as_arguments(best.values)])
    planned.record(best=str(folder / best.folder), command=command)
    page = _compare(planned, settings)
    screen.say()
    screen.facts({"best": f"{folder / best.folder}, also as {link}", "command": command})
    rates = sorted(float(trial.values["learning_rate"]) for trial in planned.trials if "learning_rate" in trial.values)
    if len(set(rates)) > 2 and float(best.values["learning_rate"]) in (rates[0], rates[-1]):
        notices.notify(
            "The best learning rate is the lowest or the highest that was tried. A better one may lie beyond."
        )
    return planned.record(best=str(folder / best.folder), command=command, page=page)


def _compare(planned: "Sweep", settings: Settings) -> str | None:
    """Compare the best trials and their base model, and return the page's path."""
    runs = [str(planned.folder / trial.folder) for trial in planned.finished()[:_COMPARED_TRIALS]]
    target = planned.folder / "comparison"
    if target.exists():
        shutil.rmtree(target)
    command = [sys.executable, "-m", "ds_toolkit", "compare", *runs, f"--output_dir={target}"]
    for name in _FOR_COMPARE:
        if name in settings.given and name not in planned.space.flags:
            value = settings.value(name)
            command += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    sys.stdout.flush()
    if subprocess.run(command, stdout=sys.stdout).returncode:
        notices.notify("The trials were not compared. The best one is complete all the same.")
        return None
    return str(target / "comparison.html")
