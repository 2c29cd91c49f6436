"""Rename the outdated keys of a user's DeepSpeed config, and collect all of the config's mistakes for one message.

Mistakes are looked for here because DeepSpeed silently ignores unknown top-level keys. Outdated keys are renamed
because DeepSpeed still obeys them while transformers ignores them.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from ds_toolkit.config.deepspeed import keys
from ds_toolkit.config.deepspeed.generate import AUTO, Config
from ds_toolkit.errors import suggestion

_SECTIONS = {*keys.KNOWN, "optimizer.params", "scheduler.params", "pipeline", "tensor_parallel", "data_types"}
_WORDS = {"true": True, "false": False, "none": None, "null": None, AUTO: AUTO}
# The digits are limited, because a longer number would overflow a float.
_NUMBER = re.compile(r"-?\d{1,100}(\.\d*)?(e-\d+|e\+?0*\d{1,2})?", re.ASCII)
_TEXTS = ("device", "nvme_path", "type", "output_path", "job_name", "project", "team", "group")


@dataclass
class Findings:
    """The results of checking a DeepSpeed file: `problems` stop the run, and `notices` are only shown."""

    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def normalise(config: Config) -> tuple[Config, Findings]:
    findings = Findings()
    normal = _section(config, "", findings)
    zero = normal.setdefault("zero_optimization", {})
    stage = zero.get("stage", 0)
    ignored = {0: zero.keys() - {"stage", "offload_optimizer", "offload_param"}, 3: keys.STAGES_1_AND_2_ONLY}
    if type(stage) is int and (idle := [key for key in zero if key in ignored.get(stage, keys.STAGE_3_ONLY)]):
        listed = ", ".join(f'"{key}"' for key in idle)
        findings.notices.append(f'Stage {stage} ignores {listed}. Remove that, or set another "stage".')
    return normal, findings


def _section(section: Config, path: str, findings: Findings) -> Config:
    normal: Config = {}
    if path == "zero_optimization":
        section = _with_offload_sections(section, findings)
    for key, raw in section.items():
        dotted, value = f"{path}.{key}".lstrip("."), _value(key, raw)
        if key.startswith(("_", "//", "#")) or key == "comment" or value is None:
            continue
        if dotted in keys.RENAMED:
            key = keys.RENAMED[dotted]
            findings.notices.append(f'"{dotted}" is read as "{key}", its name today.')
            if _value(key, section.get(key, raw)) != value:
                findings.problems.append(f'"{dotted}" and "{key}" are the same setting, and differ. Keep one.')
            dotted = f"{path}.{key}".lstrip(".")
        if not _is_kept(dotted, key, value, path, findings):
            continue
        if dotted in _SECTIONS and not isinstance(value, dict):
            findings.problems.append(f'"{dotted}" must be an object. `ds-toolkit config` writes a file to start from.')
        elif key == "nvme_path" and not isinstance(value, str):
            findings.problems.append(f'"{dotted}" is not a path. Name a folder, in quotes.')
        else:
            normal[key] = _section(value, dotted, findings) if isinstance(value, dict) else value
    return normal


def _is_kept(dotted: str, key: str, value: Any, path: str, findings: Findings) -> bool:
    """Return whether a key of a DeepSpeed file is known and has an effect. If not, add the reason to `findings`."""
    is_off = _is_off(key, value)
    if dotted in keys.REMOVED and not is_off:
        findings.problems.append(f'DeepSpeed has removed "{dotted}". Remove it. {keys.REMOVED[dotted]}'.strip())
    elif dotted in keys.UNSUPPORTED and not is_off:
        findings.problems.append(f'"{dotted}" is not supported: {keys.UNSUPPORTED[dotted]}. Remove it.')
    elif dotted in keys.NO_EFFECT:
        findings.notices.append(f'"{dotted}" has no effect. {keys.NO_EFFECT[dotted]}')
    elif dotted in keys.REMOVED or dotted in keys.UNSUPPORTED:
        findings.notices.append(f'"{dotted}" turns nothing on, and is left out.')
    elif path not in keys.KNOWN or key in keys.KNOWN[path]:
        return True
    else:
        homes = [f'"{home}"' if home else "the top of the file" for home, names in keys.KNOWN.items() if key in names]
        remedy = f" Move it to {' or '.join(homes)}." if homes else suggestion(key, keys.KNOWN[path]) or " Remove it."
        findings.problems.append(f'DeepSpeed has no setting "{dotted}".{remedy}')
    return False


def _is_off(key: str, value: Any) -> bool:
    if not isinstance(value, dict):
        return value in (False, -1) or (key == "sequence_parallel_size" and value == 1)
    return _value("", value.get("enabled", bool(value))) in (False, AUTO)


def _with_offload_sections(zero: Config, findings: Findings) -> Config:
    """Replace outdated ZeRO switches such as "cpu_offload" with sections such as "offload_optimizer"."""
    zero = dict(zero)
    pinning = {"pin_memory": zero.pop("cpu_offload_use_pin_memory")} if "cpu_offload_use_pin_memory" in zero else {}
    for old, new in keys.OFFLOAD_SWITCHES.items():
        if old in zero and _value(old, zero.pop(old)):
            findings.notices.append(f'"zero_optimization.{old}" is read as "{new}": {{"device": "cpu"}}.')
            section = zero[new] = zero.get(new) or {"device": "cpu"} | pinning
            if isinstance(section, dict) and section.get("device") != "cpu":
                findings.problems.append(f'"{old}" is on, and the device of "{new}" is not "cpu". Keep one.')
    return zero


def _value(key: str, value: Any) -> Any:
    """Convert text that spells a number, a boolean or None to that value, and a whole float to an integer."""
    if isinstance(value, list):
        return [_value(key, member) for member in value]
    if isinstance(value, str) and key not in _TEXTS:
        # Strip a trailing comma, because hjson reads an unquoted value, such as Python's True, as text up to the end of
        # the line.
        word = value.strip().removesuffix(",").lower()
        value = float(word) if _NUMBER.fullmatch(word) else _WORDS.get(word, value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
