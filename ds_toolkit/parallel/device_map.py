"""Assign each transformer block to a device, either from a user's device map or so that the model fits in memory."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

from ds_toolkit.config.limits import MOST_VALUES
from ds_toolkit.config.parallelism import device_number
from ds_toolkit.errors import UserError, shortened
from ds_toolkit.models.inspect.anatomy import Anatomy
from ds_toolkit.utils import words

_FORMS = 'Write {0: [0, 1], 1: [2, 3]}, or for an encoder-decoder {"encoder": {0: [0, 1]}, "decoder": {1: [0, 1]}}.'


@dataclass(frozen=True)
class Footprint:
    """The assumptions, such as bytes per weight, for estimating the memory that training some blocks needs."""

    # The default is for fp32 weights, gradients and Adam's two moments. Mixed precision needs the same total.
    bytes_per_weight: float = 16
    bytes_per_activation: float = 4
    tokens: int = 1024
    # Under the one-forward-one-backward schedule, stage s of S holds the activations of S - s micro-batches.
    is_pipelined: bool = False
    # The share of blocks that keep their activations. The others are recomputed, one block at a time.
    keeping: float = 1.0

    def bytes_of(self, anatomy: Anatomy, span: range, stages_from_here: int) -> float:
        totals, in_flight = anatomy.totals(span), stages_from_here if self.is_pipelined else 1
        kept = max(totals.largest_activations, self.keeping * totals.activations * in_flight)
        return totals.elements * self.bytes_per_weight + kept * self.tokens * self.bytes_per_activation


@dataclass(frozen=True)
class Placement:
    """Says which device holds each of a model's transformer blocks."""

    anatomy: Anatomy
    # The device of each block, in the order in which they run.
    devices: list[int]

    def runs(self) -> list[tuple[int, range]]:
        """Group consecutive blocks that are on the same device, and return a (device, block indices) pair per group."""
        runs = [(device, list(run)) for device, run in groupby(range(len(self.devices)), self.devices.__getitem__)]
        return [(device, range(run[0], run[-1] + 1)) for device, run in runs]

    def blocks_outside(self, device: int) -> list[str]:
        """Return the paths of the blocks that are not on this device."""
        return [block.path for block, owner in zip(self.anatomy.blocks, self.devices, strict=True) if owner != device]

    def part_devices(self) -> dict[str, int]:
        """Map the path of each block, and of each other module with parameters, to the number of its device.

        This is for model parallelism within one process. If several modules share a weight, they all go to the device
        of the first of them.
        """
        anatomy = self.anatomy
        homes: dict[str, int] = {}
        devices: dict[str, int] = {}
        for block, device in zip(anatomy.blocks, self.devices, strict=True):
            others = sorted(block.surroundings - devices.keys() - {anatomy.head})
            # Keep the modules between two blocks on one device, because a decoder adds its position embeddings to its
            # token embeddings, which may be tied to a weight on another device.
            for group in ([block.path], others, block.surroundings & {anatomy.head}):
                weights = [weight for part in group for weight in anatomy.parts[part].values()]
                home = next((homes[weight] for weight in weights if weight in homes), device)
                devices |= dict.fromkeys(group, home)
                homes = dict.fromkeys(weights, home) | homes
        return devices

    def table(self, labels: Sequence[object], copies_tied_weights: bool) -> str:
        """Format a table of each device's blocks, parameter count, share of the compute and other modules."""
        anatomy = self.anatomy
        blocks = {block.path for block in anatomy.blocks}
        total_flops = sum(block.flops for block in anatomy.blocks) or 1
        rows = [("device", "blocks", "parameters", "compute", "other modules")]
        for device in sorted(set(self.devices)):
            spans = [span for owner, span in self.runs() if owner == device]
            parts = {part for part, owner in self.part_devices().items() if owner == device}
            if copies_tied_weights:
                parts = {part for span in spans for part in anatomy.parts_of(span)}
            elements = sum(
                anatomy.elements[name] for name in {name for part in parts for name in anatomy.parts[part].values()}
            )
            ranges = []
            for span in spans:
                for stack, members in groupby((anatomy.blocks[index] for index in span), lambda block: block.stack):
                    first, *rest = (block.index for block in members)
                    ranges.append(f"{stack} {first}" + (f"-{rest[-1]}" if rest else ""))
            share = sum(anatomy.blocks[index].flops for span in spans for index in span) / total_flops
            others = ", ".join(part for part in anatomy.parts if part in parts - blocks)
            rows.append((str(labels[device]), ", ".join(ranges), f"{elements:,}", f"{share:.0%}", others))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explicit_placement(anatomy: Anatomy, device_map: Any, device_count: int) -> Placement:
    """Return the placement that a user's device map describes. Refuse a map that is malformed or cannot work."""
    depths = Counter(block.stack for block in anatomy.blocks)
    if not isinstance(device_map, Mapping):
        raise UserError(f"The device map is not a mapping. {_FORMS}")
    if len(depths) == 1 and not any(isinstance(value, dict) for value in device_map.values()):
        device_map = {next(iter(depths)): dict(device_map)}
    if device_map.keys() != depths.keys() or not all(isinstance(value, dict) for value in device_map.values()):
        raise UserError(f"The device map must place this model's {' and '.join(depths)}, and nothing else. {_FORMS}")

    problems = []
    device_of: dict[tuple[str, int], int] = {}
    for stack, depth in depths.items():
        named: list[int] = []
        for device, layers in device_map[stack].items():
            _require_layers(device, layers)
            if (number := device_number(device)) is None or number >= device_count:
                problems.append(f"there is no device {device}, only 0 to {device_count - 1}")
            else:
                device_of |= {(stack, layer): number for layer in layers}
            named += layers
        for fault, layers in (
            ("are missing", set(range(depth)) - set(named)),
            ("are repeated", {layer for layer, count in Counter(named).items() if count > 1}),
            (f"do not exist, since it has 0 to {depth - 1}", set(named) - set(range(depth))),
        ):
            if layers:
                problems.append(f"{stack} layers {shortened(str(sorted(layers)))} {fault}")
    if problems:
        raise UserError(f"The device map is wrong: {'; '.join(dict.fromkeys(problems))}. Put each layer on one device.")
    placement = Placement(anatomy, [device_of[block.stack, block.index] for block in anatomy.blocks])
    for _, span in placement.runs()[1:]:
        block = anatomy.blocks[span.start]
        if not block.can_start_stage:
            raise UserError(
                f"The model cannot be cut before {block.stack} layer {block.index}: later layers use more of the "
                "earlier ones than that layer's arguments. Drop the device map to have possible cuts chosen."
            )
    return placement


def _require_layers(device: object, layers: Any) -> None:
    is_list = isinstance(layers, list | tuple | range)
    # Test with a slice, because `len` overflows on a huge range.
    if is_list and layers[MOST_VALUES:]:
        raise UserError(f"The device map gives device {device} more than {MOST_VALUES:,} layers. Name the model's own.")
    if not is_list or any(type(layer) is not int for layer in layers):
        raise UserError(
            f"The device map gives device {device} {shortened(repr(layers))}, not a list of layers. {_FORMS}"
        )


def automatic_placement(anatomy: Anatomy, capacities: list[int], footprint: Footprint) -> Placement:
    """Divide the model's blocks into one range of consecutive blocks for each device.

    `capacities` are the devices' memory sizes.

    With pipelining, fitting in memory comes first. Among the divisions that fit, the best balance of compute wins,
    because a pipeline is only as fast as its slowest stage.

    Without pipelining, the division does not affect speed. The blocks are then divided so that the fullest device is as
    empty as possible.
    """
    count, stages = len(anatomy.blocks), len(capacities)

    @cache
    def fill(stage: int, span: range) -> float:
        return footprint.bytes_of(anatomy, span, stages - stage) / capacities[stage]

    def cost(stage: int, span: range) -> tuple[float, float]:
        if not footprint.is_pipelined:
            return 0, fill(stage, span)
        return max(1, fill(stage, span)), anatomy.totals(span).flops

    @cache
    def best(stage: int, start: int) -> tuple[tuple[float, float], list[range]] | None:
        """Find the best way to divide the blocks from index `start` on among the stages from index `stage` on.

        The best division has the lowest `cost` for its most costly stage. Return that cost, and a list with each
        stage's range of blocks. Return None if no division is possible.
        """
        if stage == stages - 1:
            return cost(stage, range(start, count)), [range(start, count)]
        options = [
            (max(cost(stage, range(start, stop)), rest[0]), [range(start, stop), *rest[1]])
            for stop in range(start + 1, count)
            if anatomy.blocks[stop].can_start_stage and (rest := best(stage + 1, stop))
        ]
        return min(options, key=lambda option: option[0], default=None)

    if (chosen := best(0, 0)) is None:
        most = 1 + sum(block.can_start_stage for block in anatomy.blocks[1:])
        why = "" if most == count else ", since later layers use more of the earlier ones than a layer's arguments"
        raise UserError(
            f"The model's {count} blocks allow at most {words.counted(most, 'stage')}{why}, not {stages}. "
            "Lower --pipeline_stages, or use --strategy zero3."
        )
    return Placement(anatomy, [stage for stage, span in enumerate(chosen[1]) for _ in span])
