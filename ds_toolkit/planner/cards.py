"""Look up a GPU's speed and bandwidth, in this module's table of datasheets and by querying the GPU itself."""

import re
from typing import NamedTuple

import torch

from ds_toolkit.utils import nvml


class Datasheet(NamedTuple):
    """The memory size, compute speed and bandwidths that the maker publishes for a GPU model."""

    gigabytes: int
    # Dense TFLOP/s in fp32, and in half precision on tensor cores.
    fp32: float
    half: float
    # In GB/s: the memory bandwidth, and the one-way bandwidth to a neighbouring GPU in a typical server.
    memory: float
    link: float
    # CUDA's major compute capability.
    generation: int
    # The bandwidth to the other GPUs, if `link` reaches only one neighbour, as an NVLink bridge does.
    far_link: float | None = None


_PCIE3, PCIE4 = 16, 32
DATASHEETS = {
    "T4": Datasheet(16, 8.1, 65, 320, _PCIE3, 7),
    "V100": Datasheet(16, 15.7, 125, 900, 150, 7),
    "TITANRTX": Datasheet(24, 16.3, 130, 672, _PCIE3, 7),
    "RTX3090": Datasheet(24, 35.6, 71, 936, PCIE4, 8),
    "RTX4090": Datasheet(24, 82.6, 165, 1008, PCIE4, 8),
    "A10": Datasheet(24, 31.2, 125, 600, PCIE4, 8),
    "A6000": Datasheet(48, 38.7, 155, 768, PCIE4, 8),
    "L4": Datasheet(24, 30.3, 121, 300, PCIE4, 8),
    "L40S": Datasheet(48, 91.6, 362, 864, PCIE4, 8),
    "A100": Datasheet(40, 19.5, 312, 1555, 300, 8),
    "H100": Datasheet(80, 67, 989, 3350, 450, 9),
    "H200": Datasheet(140, 67, 989, 4800, 450, 9),
}
# An unknown card is assumed to be like this one.
DEFAULT_CARD = "A10"
# Variants of a card that have fewer multiprocessors than its datasheet assumes.
_CUT_DOWN = re.compile(r"H\d00 (PCIE|NVL)|MIG|LAPTOP")
# Operations per multiprocessor and cycle, in fp32 and in half precision. Each entry applies from its compute
# capability up to the next entry.
_PER_CYCLE = {
    (0, 0): (256, 256),
    (7, 0): (128, 1024),
    (8, 0): (128, 2048),
    (8, 6): (256, 1024),
    (9, 0): (256, 4096),
    (10, 0): (256, 8192),
    (12, 0): (256, 1024),
}


def datasheet_of(name: str) -> Datasheet | None:
    named = [key for key in DATASHEETS if re.search(r"\W?".join(key) + r"(?!\d)", name.upper())]
    return DATASHEETS[max(named, key=len)] if named and not _CUT_DOWN.search(name.upper()) else None


def detect_datasheet(gpu: torch.device) -> tuple[Datasheet, dict[str, str]]:
    """Return the speed and bandwidths of a GPU in this machine, and a dict that describes which of them are guessed."""
    card, guesses = torch.cuda.get_device_properties(gpu), {}
    sheet = datasheet_of(card.name)
    if sheet is None and (clock := nvml.top_clock(gpu)):
        guesses["rates"] = f"the {card.name}, which has no datasheet, is as fast as its clock suggests (--calibrate)"
        per_cycle = _PER_CYCLE[max(since for since in _PER_CYCLE if since <= (card.major, card.minor))]
        fp32, half = (card.multi_processor_count * clock * count / 1e12 for count in per_cycle)
        if "GeForce" in card.name and card.major > 7:
            # GeForce cards run half-precision products at half speed when they accumulate in fp32.
            half /= 2
        sheet = DATASHEETS[DEFAULT_CARD]._replace(fp32=fp32, half=half)
    elif sheet is None:
        guesses["rates"] = f"the {card.name}, which has no datasheet, is as fast as an {DEFAULT_CARD} (--calibrate)"
        sheet = DATASHEETS[DEFAULT_CARD]
    sheet = sheet._replace(generation=card.major, memory=(nvml.memory_bandwidth(gpu) or 0) / 1e9 or sheet.memory)
    if links := nvml.links(gpu):
        near = max(links.nvlink, links.pcie)
        return sheet._replace(link=near / 1e9, far_link=(links.pcie if links.is_bridged else near) / 1e9), guesses
    link = min(sheet.link, PCIE4) if "PCIE" in card.name.upper() else sheet.link
    guesses["link"] = f"the GPUs are linked at {link:.0f} GB/s, since NVML does not report the link (--calibrate)"
    return sheet._replace(link=link), guesses
