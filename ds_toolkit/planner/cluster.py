"""The hardware that a plan is for: detected, or described in words."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import psutil
import torch

from ds_toolkit import hardware
from ds_toolkit.errors import UserError, suggestion
from ds_toolkit.settings import parse_size

_GIB = 2**30


class _Datasheet(NamedTuple):
    gigabytes: int
    # Dense TFLOP/s, with tensor cores for half precision.
    fp32: float
    half: float
    # GB/s: of its memory, and one way to its neighbours in the usual server.
    memory: float
    link: float
    generation: int


_PCIE3, _PCIE4 = 16, 32
_DATASHEETS = {
    "T4": _Datasheet(16, 8.1, 65, 320, _PCIE3, 7),
    "V100": _Datasheet(16, 15.7, 125, 900, 150, 7),
    "TITANRTX": _Datasheet(24, 16.3, 130, 672, _PCIE3, 7),
    "RTX3090": _Datasheet(24, 35.6, 71, 936, _PCIE4, 8),
    "RTX4090": _Datasheet(24, 82.6, 165, 1008, _PCIE4, 8),
    "A10": _Datasheet(24, 31.2, 125, 600, _PCIE4, 8),
    "A6000": _Datasheet(48, 38.7, 155, 768, _PCIE4, 8),
    "L4": _Datasheet(24, 30.3, 121, 300, _PCIE4, 8),
    "L40S": _Datasheet(48, 91.6, 362, 864, _PCIE4, 8),
    "A100": _Datasheet(40, 19.5, 312, 1555, 300, 8),
    "H100": _Datasheet(80, 67, 989, 3350, 450, 9),
    "H200": _Datasheet(140, 67, 989, 4800, 450, 9),
}
# What stands in for a card that is known by its size alone.
_UNNAMED = "A10"
_LINKS = {"nvlink": 300, "pcie": _PCIE4, "infiniband": 25, "ethernet": 1.25}
# Assumed: the share of a datasheet's rates that large products and collectives reach, and a plain server core.
_REACHED = 0.7
_CORE_FLOPS, _CORE_BANDWIDTH, _GLOO_BANDWIDTH = 50e9, 10e9, 1e9


@dataclass(frozen=True)
class Device:
    name: str
    memory_bytes: int
    # By precision.
    flops: dict[str, float]
    memory_bandwidth: float
    # CUDA's major compute capability, or 0 for a CPU rank.
    generation: int = 0


@dataclass(frozen=True)
class Cluster:
    """`devices` are those of all nodes, and the host's figures those of one."""

    devices: list[Device]
    nodes: int
    host_bytes: int
    # Bytes a second: between the devices of a node, and into a node.
    link: float
    network: float = _LINKS["infiniband"] * 1e9 * _REACHED
    is_calibrated: bool = False

    @property
    def on_gpus(self) -> bool:
        return self.devices[0].generation > 0

    @property
    def per_node(self) -> int:
        return len(self.devices) // self.nodes

    def bandwidth(self, span: int) -> float:
        """Of a ring over ranks that lie within `span` neighbouring devices."""
        return self.link if span <= self.per_node else min(self.link, self.network)

    @property
    def has_fast_bf16(self) -> bool:
        return all(device.generation >= 8 for device in self.devices)

    def calibrated(self, survey: dict[str, Any]) -> "Cluster":
        """With the rates of `bench.machine.survey`."""
        devices = [
            replace(device, flops=device.flops | measured["matmul_flops"])
            for device, measured in zip(self.devices, survey["devices"], strict=True)
        ]
        link = survey["interconnect"]["bytes_per_second"] if survey["interconnect"] else self.link
        return replace(self, devices=devices, link=link, is_calibrated=True)


def _gpu(name: str, sheet: _Datasheet, memory_bytes: int) -> Device:
    rates = {"fp32": sheet.fp32, "bf16": sheet.half if sheet.generation > 7 else sheet.fp32, "fp16": sheet.half}
    flops = {precision: rate * 1e12 * _REACHED for precision, rate in rates.items()}
    return Device(name, memory_bytes, flops, sheet.memory * 1e9 * _REACHED, sheet.generation)


def _sheet_of(name: str) -> _Datasheet:
    named = (key for key in _DATASHEETS if re.search(r"\W?".join(key) + r"(?!\d)", name.upper()))
    return _DATASHEETS[max(named, key=len, default=_UNNAMED)]


def detected_device(device: torch.device, local_ranks: int, threads: int) -> Device:
    name, memory = hardware.device_name(device), hardware.memory_bytes(device, local_ranks)
    if device.type == "cuda":
        return _gpu(name, _sheet_of(name)._replace(generation=torch.cuda.get_device_capability(device)[0]), memory)
    rate = _CORE_FLOPS * threads
    return Device(name, memory, {"fp32": rate, "bf16": rate / 2, "fp16": rate / 2}, _CORE_BANDWIDTH * threads**0.5)


def cluster_of(devices: list[Device], nodes: int, host_bytes: int | None = None) -> Cluster:
    link = min(_sheet_of(device.name).link for device in devices) * 1e9 * _REACHED
    host = host_bytes or int(psutil.virtual_memory().total)
    return Cluster(devices, nodes, host, link if devices[0].generation else _GLOO_BANDWIDTH)


def this_machine(count: int | None, use_cpu: bool) -> Cluster:
    """All its GPUs unless `count` says fewer, or else CPU ranks."""
    gpus = [] if use_cpu else hardware.visible_gpus()
    if gpus and (count or 0) > len(gpus):
        raise UserError(f"--devices is {count}, and {len(gpus)} GPUs are visible. Describe others with --gpus.")
    if gpus:
        return cluster_of([detected_device(gpu, 1, 1) for gpu in gpus[:count]], 1)
    count = count or 1
    return cluster_of([detected_device(hardware.CPU, count, max(1, hardware.usable_cores() // count))] * count, 1)


def described(text: str, nodes: int) -> Cluster:
    """One node's GPUs, such as "8xV100-16GB" or "8GB,24GB". Its host has twice their memory, and 64 GB at least."""
    devices = []
    for entry in text.split(","):
        parts = re.fullmatch(
            r"(?:(\d+) ?[x*] ?)?(?:([A-Z][\w ]*?)(?:[- ]|$))?(\d[\d.]* ?[MGT]I?B?)?", entry.strip().upper(), re.I
        )
        if not parts or not (parts[2] or parts[3]) or not int(parts[1] or 1):
            raise UserError(f"--gpus has {entry!r}. Write it as 8xV100-16GB, 4xA100 or 8GB,24GB.")
        name = (parts[2] or "").replace(" ", "")
        if name and name not in _DATASHEETS:
            raise UserError(
                f"There is no datasheet of {name}.{suggestion(name, _DATASHEETS)} Give its size alone, such as "
                f"2x24GB, or one of {', '.join(_DATASHEETS)}."
            )
        sheet = _DATASHEETS[name or _UNNAMED]
        memory = parse_size(parts[3], "--gpus") if parts[3] else sheet.gigabytes * _GIB
        devices += [_gpu(name or "GPU", sheet, memory)] * int(parts[1] or 1)
    return cluster_of(devices * nodes, nodes, max(64 * _GIB, 2 * sum(device.memory_bytes for device in devices)))


def parse_link(text: str, flag: str) -> float:
    rate = re.fullmatch(r"(\d+(?:\.\d+)?) ?G(B|b)(?:/s|ps)?", text.strip())
    if text.lower() in _LINKS:
        return _LINKS[text.lower()] * 1e9 * _REACHED
    if not rate or not float(rate[1]):
        raise UserError(f"{flag} is {text!r}. Give {', '.join(_LINKS)}, or a rate such as 25GB/s or 100Gb/s.")
    return float(rate[1]) * 1e9 * _REACHED / (8 if rate[2] == "b" else 1)
