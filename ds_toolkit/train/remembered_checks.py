"""Store the results of the start-up checks on disk, so that later runs of an unchanged model need not repeat them.

A result is reused only with the same model files, settings, devices and installed packages. A check that refuses the
run stores nothing.
"""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from ds_toolkit.checks.runner import ProbeRunner
from ds_toolkit.config.facts import Fact, flags_of
from ds_toolkit.config.groups import DeviceSettings, ModelSettings
from ds_toolkit.ops.attention.packing import disable_packing, enable_packing
from ds_toolkit.ops.loss.logit_transform import record_logit_transform
from ds_toolkit.tasks.parts.fast_paths import FastPaths
from ds_toolkit.train.job import Job
from ds_toolkit.utils import hardware, notices
from ds_toolkit.utils.cache_folder import cache_folder
from ds_toolkit.utils.files import package_checksum, write_atomically

# The planner may choose these anew for each run, and no remembered check depends on them.
_TUNED_FLAGS = {"coalesce_grad_reduction", "selective_checkpointing"}


def remembered(
    job: Job, runner: ProbeRunner, check: Callable[..., FastPaths], *arguments: int | str | None
) -> FastPaths:
    """Return `check(runner, *arguments)`, or the result that it had in an earlier run. All ranks call this together.

    The notices of the earlier run are shown again.
    """
    if job.loaded.files_identity is None:
        return check(runner, *arguments)
    inputs = (check.__name__, arguments, _storable(runner.model.paths))
    # The ranks run a check together, so all of them follow rank 0's cache.
    devices = job.world.gather([(hardware.device_name(device), hardware.describe(device)) for device in job.devices])
    path = job.world.on_main(lambda: cache_folder("checks") / f"{_key(job, inputs, devices)}.json")
    if stored := job.world.on_main(lambda: _read(path)):
        return _restore(runner, stored)
    with notices.recorded() as shown:
        paths = check(runner, *arguments)
    job.world.on_main(lambda: _write(path, _record(job, paths, shown)))
    return paths


def _key(job: Job, inputs: tuple[Any, ...], devices: list[Any]) -> str:
    settings = job.task.settings
    names = (flags_of(ModelSettings).keys() | flags_of(DeviceSettings).keys()) - _TUNED_FLAGS
    facts = [
        inputs,
        job.loaded.files_identity,
        job.source.config.to_dict(),
        job.task.token_cache_key(),
        {name: job.settings.value(name) for name in sorted(names)},
        settings.values_with(Fact.TRACE),
        settings.task_values,
        {name: settings.value(name) for name in ("do_train", "tf32", "neftune_noise_alpha")},
        (job.train is None, job.strategy, job.placement, devices),
        _installed_packages(),
        package_checksum(),
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts, default=repr).encode())


@cache
def _installed_packages() -> list[str]:
    """Return the name and version of every installed package. A model may use optional kernels if it finds them."""
    return sorted(entry.name for folder in sys.path for entry in Path(folder).glob("*.dist-info"))


def _storable(paths: FastPaths) -> dict[str, Any]:
    # A logit transform holds functions and tensors, so only its length is stored.
    length = None if paths.logit_transform is None else len(paths.logit_transform)
    return {"paths": asdict(replace(paths, logit_transform=None)), "logit_operations": length}


def _record(job: Job, paths: FastPaths, shown: list[str]) -> dict[str, Any]:
    return _storable(paths) | {
        "attention_fallbacks": sorted(job.loaded.attention_fallbacks),
        "notices": shown,
    }


def _restore(runner: ProbeRunner, stored: dict[str, Any]) -> FastPaths:
    """Put the model into the state in which the remembered check left it, and return the check's result."""
    loaded, paths = runner.model, FastPaths(**stored["paths"])
    if paths.packs:
        enable_packing(loaded.module)
    elif "packed_rows" in paths.disabled_reasons:
        disable_packing(loaded.module)
    loaded.attention_fallbacks.update(stored["attention_fallbacks"])
    for notice in stored["notices"]:
        notices.notify(notice)
    if not stored["logit_operations"]:
        return replace(paths, logit_transform=None if stored["logit_operations"] is None else [])
    transform = loaded.paths.logit_transform
    if not transform:
        inputs = loaded.inputs(runner.with_paths(FastPaths()).collate([runner.task.encoder.probe_row(3)]))
        transform = record_logit_transform(loaded.module, loaded.module.get_output_embeddings(), inputs)
    return replace(paths, logit_transform=transform)


def _read(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        return dict(json.loads(path.read_text()))
    return None


def _write(path: Path, record: dict[str, Any]) -> None:
    # An unwritable cache only means that the next run repeats the checks.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(record))
