"""Describe the hardware for which the planner predicts memory use and speed.

The hardware is detected on this machine, or parsed from flags such as --gpus.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ds_toolkit.config.settings import parse_size
from ds_toolkit.distributed.rank_device import require_usable_gpus
from ds_toolkit.errors import UserError, suggestion
from ds_toolkit.planner.cards import DATASHEETS, DEFAULT_CARD, PCIE4, Datasheet, detect_datasheet
from ds_toolkit.utils import hardware

_GIB = 2**30
_LINKS = {"nvlink": 300, "pcie": PCIE4, "infiniband": 25, "ethernet": 1.25}
# The assumed fraction of a datasheet's rates that large matrix products and collectives reach.
_EFFICIENCY = 0.7
# Assumed for CPUs: a server core's FLOP/s, and the bytes per second of its memory and of gloo.
_CORE_FLOPS, _CORE_BANDWIDTH, _GLOO_BANDWIDTH = 50e9, 10e9, 1e9


@dataclass(frozen=True)
class Device:
    """The memory size, compute speed and bandwidths of one GPU, or of one rank that runs on the CPU."""

    name: str
    memory_bytes: int
    # FLOP/s for each precision.
    flops: dict[str, float]
    memory_bandwidth: float
    # CUDA's major compute capability, or 0 for a CPU rank.
    generation: int = 0
    # Bytes per second to a neighbouring device, and to the node's farthest device.
    link: float = _GLOO_BANDWIDTH
    far_link: float = _GLOO_BANDWIDTH
    # A description of each guessed figure, under the key "rates" or "link".
    guesses: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Cluster:
    """The devices, nodes and network for which the planner predicts memory use and speed.

    `devices` lists the devices of all nodes, and `host_bytes` is the main memory of one node.
    """

    devices: list[Device]
    nodes: int
    host_bytes: int
    # Bytes per second: between the devices of a node, and into a node.
    link: float
    network: float = _LINKS["infiniband"] * 1e9 * _EFFICIENCY
    is_calibrated: bool = False
    is_network_known: bool = False
    # Whether every machine has the tools that `torch.compile` needs. This is assumed until a run starts on them.
    can_compile: bool = True
    # A description of each guessed figure, under the key "rates", "link", "host" or "network".
    guesses: dict[str, str] = field(default_factory=dict)

    def knowing(self, subject: str, **values: Any) -> "Cluster":
        """Return a copy of the cluster in which a guessed figure, such as the link bandwidth, has a known value.

        For example, `knowing("link", link=1e9)` sets the field `link`, and removes the note "link" from `guesses`.
        """
        return replace(self, guesses={key: text for key, text in self.guesses.items() if key != subject}, **values)

    def times(self, factor: int) -> "Cluster":
        """Return a cluster with `factor` times as many nodes."""
        return replace(self, devices=self.devices * factor, nodes=self.nodes * factor).with_network_guess()

    def with_network_guess(self) -> "Cluster":
        """Return the cluster with a note in `guesses` that the bandwidth between nodes is only assumed.

        No note is added if the cluster has one node, or if the user gave --network.
        """
        if self.nodes == 1 or self.is_network_known:
            return self
        guess = f"the network carries {self.network / _EFFICIENCY / 1e9:.0f} GB/s into each node (--network)"
        return replace(self, guesses=self.guesses | {"network": guess})

    @property
    def on_gpus(self) -> bool:
        return self.devices[0].generation > 0

    @property
    def per_node(self) -> int:
        return len(self.devices) // self.nodes

    def bandwidth(self, span: int) -> float:
        """Return the bytes per second of a ring collective whose ranks are spread over `span` consecutive devices.

        If `span` exceeds the devices of one node, the network between the nodes also limits the rate.
        """
        return self.link if span <= self.per_node else min(self.link, self.network)

    @property
    def has_fast_bf16(self) -> bool:
        return all(device.generation >= 8 for device in self.devices)

    def calibrated(self, survey: dict[str, Any]) -> "Cluster":
        """Return a copy of the cluster with measured matmul speeds and link bandwidth in place of the estimates.

        `survey` has the measurements, as `bench.machine.survey` returns them.
        """
        devices = [
            replace(device, flops=device.flops | measured["matmul_flops"])
            for device, measured in zip(self.devices, survey["devices"], strict=True)
        ]
        link = survey["interconnect"]["bytes_per_second"] if survey["interconnect"] else self.link
        return self.knowing("rates", devices=devices, is_calibrated=True).knowing("link", link=link)


def _gpu(name: str, sheet: Datasheet, memory_bytes: int, guesses: dict[str, str]) -> Device:
    rates = {"fp32": sheet.fp32, "bf16": sheet.half if sheet.generation > 7 else sheet.fp32, "fp16": sheet.half}
    flops = {precision: rate * 1e12 * _EFFICIENCY for precision, rate in rates.items()}
    memory, link, far_link = (
        rate * 1e9 * _EFFICIENCY for rate in (sheet.memory, sheet.link, sheet.far_link or sheet.link)
    )
    return Device(name, memory_bytes, flops, memory, sheet.generation, link, far_link, guesses)


def detected_device(device: torch.device, local_ranks: int, threads: int) -> Device:
    name, memory = hardware.device_name(device), hardware.memory_bytes(device, local_ranks)
    if device.type == "cuda":
        sheet, guesses = detect_datasheet(device)
        return _gpu(name, sheet, memory, guesses)
    rate = _CORE_FLOPS * threads
    rates = {"fp32": rate, "bf16": 2 * rate if hardware.cpu_has_bf16() else rate / 2, "fp16": rate / 2}
    return Device(name, memory, rates, _CORE_BANDWIDTH * threads**0.5)


def cluster_of(devices: list[Device], nodes: int, host_bytes: int | None = None) -> Cluster:
    per_node = len(devices) // nodes
    link = min(device.link if per_node <= 2 else device.far_link for device in devices)
    guesses = {subject: text for device in devices for subject, text in device.guesses.items()}
    cluster = Cluster(devices, nodes, host_bytes or hardware.host_bytes(), link, guesses=guesses).with_network_guess()
    return cluster if per_node > 1 else cluster.knowing("link")


def this_machine(count: int | None, use_cpu: bool) -> Cluster:
    """Describe this machine as a `Cluster` of its first `count` GPUs, or of all its GPUs if `count` is None.

    With `use_cpu`, or if there is no GPU, the cluster has `count` ranks on the CPU instead (one by default).
    """
    if not use_cpu:
        require_usable_gpus(count)
    gpus = [] if use_cpu else hardware.visible_gpus()
    if gpus and (count or 0) > len(gpus):
        raise UserError(f"--devices is {count}, and {len(gpus)} GPUs are visible. Describe others with --gpus.")
    if gpus:
        return cluster_of([detected_device(gpu, 1, 1) for gpu in gpus[:count]], 1)
    count = count or 1
    return cluster_of([detected_device(hardware.CPU, count, max(1, hardware.usable_cores() // count))] * count, 1)


def described(text: str, nodes: int) -> Cluster:
    """Build a `Cluster` from the value of --gpus, which lists one node's GPUs, such as "8xV100-16GB" or "8GB,24GB".

    Each node is assumed to have twice as much main memory as GPU memory, and at least 64 GB.
    """
    devices = []
    for entry in text.split(","):
        parts = re.fullmatch(
            r"(?:(\d+) ?[x*] ?)?(?:((?:[A-Z]|\d{4}(?! ?MI?B?$))[\w ]*?)(?:[- ]|$))?(\d[\d.]* ?[MGT]I?B?)?",
            entry.strip().upper(),
            re.I,
        )
        if not parts or not (parts[2] or parts[3]) or not int(parts[1] or 1):
            raise UserError(f"--gpus has {entry!r}. Write it as 8xV100-16GB, 2x4090 or 8GB,24GB.")
        name = re.sub(r"^(?=\d)", "RTX", re.sub("NVIDIA|GEFORCE| ", "", parts[2] or ""))
        if name and name not in DATASHEETS:
            raise UserError(
                f"There is no datasheet of {name}.{suggestion(name, DATASHEETS)} Give its size alone, such as "
                f"2x24GB, or one of {', '.join(DATASHEETS)}."
            )
        sheet = DATASHEETS[name or DEFAULT_CARD]
        memory = parse_size(parts[3], "--gpus") if parts[3] else sheet.gigabytes * _GIB
        guesses = {"link": f"the GPUs are linked at {sheet.link:.0f} GB/s (--interconnect)"}
        if not name:
            guesses["rates"] = f"a GPU given by its size is as fast as an {DEFAULT_CARD}"
        devices += [_gpu(name or "GPU", sheet, memory, guesses)] * int(parts[1] or 1)
    cluster = cluster_of(devices * nodes, nodes, max(64 * _GIB, 2 * sum(device.memory_bytes for device in devices)))
    host = f"a node has {cluster.host_bytes // _GIB} GB of host memory (--host_memory)"
    return replace(cluster, guesses=cluster.guesses | {"host": host})


def parse_link(text: str, flag: str) -> float:
    """Parse an interconnect's name or rate, such as "nvlink" or "100Gb/s", into bytes per second.

    The result is below the nominal rate, because collectives reach only a fraction of that rate.
    """
    rate = re.fullmatch(r"(\d+(?:\.\d+)?) ?G(B|b)(?:/s|ps)?", text.strip())
    if text.lower() in _LINKS:
        return _LINKS[text.lower()] * 1e9 * _EFFICIENCY
    if not rate or not float(rate[1]):
        raise UserError(f"{flag} is {text!r}. Give {', '.join(_LINKS)}, or a rate such as 25GB/s or 100Gb/s.")
    return float(rate[1]) * 1e9 * _EFFICIENCY / (8 if rate[2] == "b" else 1)
