"""A device map puts each block on one device, or gives one message."""

import json

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from ds_toolkit.cli.flags import settings_from
from ds_toolkit.config.defaults import choose_strategy
from ds_toolkit.config.parallelism import read_device_map
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError
from ds_toolkit.models.inspect.anatomy import Anatomy, Block
from ds_toolkit.parallel.device_map import explicit_placement
from tests.fuzz.support import YAML_SCRAPS, damaged, fuzzed, mistyped, outcome, saved

DEVICES = 4
MAPS = [{"encoder": {0: [0, 1], 1: [2]}, "decoder": {1: [0, 1]}}, {"encoder": {0: [0, 1, 2]}, "decoder": {3: [1, 0]}}]


def anatomy(**depths):
    blocks = [Block(f"{stack}.{at}", stack, at) for stack, depth in depths.items() for at in range(depth)]
    return Anatomy(blocks, {}, {}, set(), None)


@st.composite
def placements(draw):
    """The device of each block of each stack, and a map that says so."""
    stacks = draw(st.sampled_from([["decoder"], ["encoder", "decoder"]]))
    devices = {stack: draw(st.lists(st.integers(0, DEVICES - 1), min_size=1, max_size=12)) for stack in stacks}
    device_map = {stack: {} for stack in stacks}
    for stack in stacks:
        for layer in draw(st.permutations(range(len(devices[stack])))):
            device_map[stack].setdefault(devices[stack][layer], []).append(layer)
    return devices, device_map


@fuzzed(30)
@given(placement=placements(), form=st.sampled_from(["python", "json", "tight", "tabs", "file", "settings"]))
def test_a_map_in_any_form_places_each_block_where_it_says(placement, form, tmp_path):
    devices, device_map = placement
    device_map = device_map if "encoder" in device_map else device_map["decoder"]
    match form:
        case "python":
            text = str(device_map)
        case "file":
            text = str(saved(tmp_path / "map.yaml", yaml.safe_dump(device_map)))
        case "settings":
            path = saved(tmp_path / "run.yaml", yaml.safe_dump({"device_map": device_map}))
            text = settings_from({"file": str(path)}).device_map
        case _:
            options = {"json": {}, "tight": {"separators": (",", ":")}, "tabs": {"indent": "\t"}}[form]
            text = json.dumps(device_map, **options)
    model = anatomy(**{stack: len(each) for stack, each in devices.items()})
    found = explicit_placement(model, read_device_map(text), DEVICES)
    assert found.devices == [device for each in devices.values() for device in each]


@fuzzed(60)
@given(st.dictionaries(st.integers(-1, DEVICES), st.lists(st.integers(-1, 3), max_size=3), max_size=3))
@example({1: [2, 0], 3: [1]})
def test_a_map_is_accepted_only_if_it_has_each_block_once(device_map):
    layers = sorted(layer for each in device_map.values() for layer in each)
    is_right = layers == [0, 1, 2] and device_map.keys() <= set(range(DEVICES))
    found = outcome(lambda: explicit_placement(anatomy(decoder=3), device_map, DEVICES), "device map")
    assert isinstance(found, UserError) != is_right


@fuzzed(80)
@given(
    content=damaged([write(each) for each in MAPS for write in (str, json.dumps, yaml.safe_dump)], YAML_SCRAPS)
    | mistyped(MAPS).map(lambda each: json.dumps(each).encode()),
    is_file=st.booleans(),
)
@example(content="{²: [0]}".encode(), is_file=False)
@example(content=b"{0: [2020-13-45]}", is_file=False)
@example(content=b"{0: [0-999999999999]}", is_file=False)
@example(content=b"{0: " + b"[" * 2000, is_file=False)
@example(content=b"0: " + str(list(range(100))).encode(), is_file=False)
def test_a_damaged_map_gives_a_placement_or_one_message(content, is_file, tmp_path):
    def place():
        text = str(saved(tmp_path / "map.yaml", content)) if is_file else content.decode(errors="surrogateescape")
        choose_strategy(Settings.of({"device_map": text, "do_train": True}), 1, DEVICES)
        return explicit_placement(anatomy(encoder=3, decoder=2), read_device_map(text), DEVICES)

    found = outcome(place, "device map", "--device_map", "map.yaml")
    assert isinstance(found, UserError) or (len(found.devices) == 5 and set(found.devices) <= set(range(DEVICES)))


@pytest.mark.parametrize("stop", [10**12, 10**30])
def test_a_range_from_python_is_refused_without_being_counted(stop):
    with pytest.raises(UserError, match="more than 100,000 layers"):
        explicit_placement(anatomy(decoder=3), {0: range(stop)}, DEVICES)
