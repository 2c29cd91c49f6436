"""From measurements to figures, verdicts and reports."""

import base64
import copy
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from torch.utils.flop_counter import FlopCounterMode

from ds_toolkit.bench import reports
from ds_toolkit.bench.regression import compare
from ds_toolkit.bench.results import _agreement, recommend
from ds_toolkit.bench.suite import Cell, make_suite
from ds_toolkit.distributed.spawn import core_shares
from ds_toolkit.models.inspect.flops import forward_flops
from ds_toolkit.models.inspect.meta_model import traceable_meta_model
from ds_toolkit.planner.search import largest_batch
from tests.support import tiny
from tests.support.ranks import ROOT, read_json


@pytest.fixture
def stored():
    """Results of format 1, which every later release must read."""
    return read_json(ROOT / "tests" / "fixtures" / "benchmark-v1.json")


def cell_of(results, name):
    return next(cell for cell in results["cells"] if cell["name"] == name)


@pytest.mark.parametrize("kind", ["llama", "t5", "bart"])
def test_flops_are_those_of_a_real_pass(kind):
    model = tiny.model(kind)
    model.set_attn_implementation("eager")
    has_target = model.config.is_encoder_decoder
    inputs = {"input_ids": 37} | ({"decoder_input_ids": 19} if has_target else {})
    with FlopCounterMode(display=False) as counter:
        type(model)._from_config(model.config, attn_implementation="eager")(
            **{name: torch.full((1, length), 5) for name, length in inputs.items()}
        )
    meta_model = traceable_meta_model(tiny.auto_class(model.config), model.config)
    length = 19 if has_target else 37
    every, fewer = forward_flops(meta_model, np.array([[37, 19 * has_target]] * 2), np.array([length, length - 3]))
    assert every == pytest.approx(counter.get_total_flops(), rel=1e-6)
    assert every - fewer == pytest.approx(3 * 2 * 32 * tiny.VOCABULARY)


@pytest.mark.parametrize("capacity", [50, 112, 130, 1000, 9000, 10**6])
@pytest.mark.parametrize("hidden", [0, 0.3])
def test_the_search_finds_the_largest_batch(capacity, hidden):
    """`hidden` is memory that the peak does not show, such as a GPU's fragments."""
    tried = []

    def attempt(batch):
        tried.append(batch)
        peak = max(110, 100 + 7 * batch)
        return {"status": "ok", "value": peak} if peak * (1 + hidden) <= capacity else {"status": "out of memory"}

    found = largest_batch(attempt, capacity, 4, 1024)
    assert len(tried) == len(set(tried)) <= (11 if hidden else 6)
    truth = max((batch for batch in range(1, 1025) if attempt(batch)["status"] == "ok"), default=0)
    assert truth / 1.05 <= found["rows"] <= truth
    assert found["is_limit"] == (truth < 1024) or truth > 1024 / 1.05


@pytest.mark.parametrize(("predicted", "tries"), [(10, 2), (11, 2), (4, 4), (30, 8)])
def test_a_prediction_shortens_the_search_and_does_not_decide_it(predicted, tries):
    tried = []

    def attempt(batch):
        tried.append(batch)
        return {"status": "ok", "value": batch} if batch <= 10 else {"status": "out of memory"}

    assert largest_batch(attempt, 10, predicted, 1024, is_near=True) == {"rows": 10, "is_limit": True}
    assert len(tried) <= tries


def test_a_search_that_is_cut_short_claims_no_limit():
    def attempt(batch):
        return {"status": "ok", "value": batch} if batch < 20 else {"status": "timed out"}

    assert largest_batch(attempt, 1000, 4, 1024) == {"rows": 8, "is_limit": False}


def test_every_cell_has_the_same_global_batch_and_share_of_cores():
    flags = {
        "config_name": "x",
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "tensor_parallel": 2,
    }
    suite = make_suite({"w": flags}, ["zero2", "mp", "dataparallel", "tp"], [4, 1], 4, {})
    layouts = [(cell.strategy, cell.devices, suite.ranks(cell)) for cell in suite.cells()]
    assert layouts == [
        ("single", 1, 1),
        ("zero2", 1, 1),
        ("zero2", 4, 4),
        ("mp", 4, 1),
        ("dataparallel", 4, 1),
        ("tp", 4, 4),
    ]
    assert {suite.flags(cell)["global_batch_size"] for cell in suite.cells()} == {24}
    assert "tensor_parallel" not in suite.flags(Cell("w", "zero2", 4))
    assert len({len(share) for share in core_shares(3)}) == 1


def test_a_wrong_gradient_scale_or_a_drifting_loss_does_not_agree():
    right = {"losses": [4.0, 3.0], "first_grad_norm": 1.0}
    assert _agreement([right | {"losses": [4.0, 3.00001]}], right, "fp32")["loss_agrees"]
    assert not _agreement([right, right | {"losses": [4.0, 3.001]}], right, "fp32")["loss_agrees"]
    assert not _agreement([right | {"first_grad_norm": 2.0}], right, "bf16")["loss_agrees"]


def test_a_cell_that_disagrees_is_not_recommended(stored):
    ddp = cell_of(stored, "decoder: ddp x2")
    ddp |= {"tokens_per_second": 1e9, "tokens_per_second_by_repeat": [1e9]}
    assert recommend(stored["cells"]).startswith("Use ddp x2")
    ddp["loss_agrees"] = False
    assert "ddp" not in recommend(stored["cells"])


@pytest.mark.parametrize(
    ("key", "change", "phrase"),
    [
        ("peak_bytes", lambda value: value * 1.1, "peak_bytes rose"),
        ("sent_bytes_per_step", lambda value: value * 1.5, "sent_bytes_per_step rose"),
        ("padding_share", lambda value: value + 0.1, "padding_share rose"),
        ("loss_agrees", lambda _: False, "differs from that of decoder: single x1"),
        ("status", lambda _: "timed out", "timed out"),
        ("speedup", lambda value: value * 0.7, "speedup fell"),
        ("largest_batch", lambda batch: batch | {"rows": batch["rows"] // 2}, "largest batch fell"),
    ],
)
def test_each_kind_of_regression_names_its_cell(key, change, phrase, stored):
    for cell in stored["cells"]:
        cell["spread"] = 0.05
    assert not compare(stored, stored, gates_timing=True).regressions
    now = copy.deepcopy(stored)
    cell_of(now, "decoder: ddp x2")[key] = change(cell_of(now, "decoder: ddp x2")[key])
    (found,) = compare(now, stored, gates_timing=True).regressions
    assert found.startswith("decoder: ddp x2: ") and phrase in found


def test_speed_is_gated_only_where_it_can_be(stored):
    for cell in stored["cells"]:
        cell["spread"] = 0.05
    now = copy.deepcopy(stored)
    cell_of(now, "decoder: single x1")["mfu"] *= 0.7
    assert compare(now, stored, gates_timing=True).regressions
    assert not compare(now, stored, gates_timing=False).regressions
    noisy = copy.deepcopy(now)
    cell_of(noisy, "decoder: single x1")["spread"] = 0.7
    assert not compare(noisy, stored, gates_timing=True).regressions
    now["hardware"]["device_model"] = "another"
    cell_of(now, "decoder: ddp x2")["peak_bytes"] *= 2
    elsewhere = compare(now, stored, gates_timing=True)
    assert "other hardware" in elsewhere.notes[0]
    assert ["peak_bytes" in found for found in elsewhere.regressions] == [True]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.addresses = [], "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("flag", ["train_file", "dataset_name", "data_dir"])
def test_a_report_names_the_data(flag, stored):
    for flags in stored["suite"]["workloads"].values():
        flags[flag] = "mine"
    assert "on mine: " in reports.terminal(stored) and "made-up" not in reports.terminal(stored)


def test_names_stay_text(stored):
    name = "_<script>x</script> | *a* [b](c) $\\frac$ {{ 7*7 }} `d` &amp; 数"
    plain = [
        Page(html)
        for html in (reports.page(stored), MarkdownIt("gfm-like", {"linkify": False}).render(reports.markdown(stored)))
    ]
    for part in (stored["workloads"], stored["recommendations"], stored["suite"]["workloads"]):
        part[name] = part.pop("decoder")
    for cell in stored["cells"]:
        cell["workload"] = name
    stored["cells"][1]["strategy"] = name
    stored["suite"]["workloads"][name]["model_name_or_path"] = "\x1b[2Jmodel\nname"
    named = [
        Page(html)
        for html in (reports.page(stored), MarkdownIt("gfm-like", {"linkify": False}).render(reports.markdown(stored)))
    ]
    for before, after in zip(plain, named, strict=True):
        assert after.tags == before.tags and after.text.count(name) == 3
    assert len(named[0].addresses) == 4
    for address in named[0].addresses:
        image = base64.b64decode(address.removeprefix("data:image/svg+xml;base64,")).decode()
        assert not [element for element in ElementTree.fromstring(image).iter() if "script" in element.tag]
        assert not re.search(r'href="[^#]', image)
    assert "\x1b" not in reports.terminal(stored) and "model\\nname" in reports.terminal(stored)


def table_rows(path):
    lines = (line for line in path.read_text().splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_the_manual_shows_each_recorded_job_beside_its_fastest_peer():
    tools = {"trainer": "Trainer", "trl": "TRL", "llamafactory": "LLaMA-Factory"}
    files = [ROOT / "benchmarks" / "results" / name for name in ("peers.md", "peers-bf16.md")]
    arms = [row for path in files for row in table_rows(path) if row[5].isdigit()]
    recorded = []
    for ours in (row for row in arms if row[2] == "toolkit"):
        if not (peers := [row for row in arms if row[:2] == ours[:2] and row[2] in tools]):
            continue
        peer = max(peers, key=lambda row: int(row[5]))
        # Tokens per second, the process's memory and the tensors' memory.
        recorded.append([tools[peer[2]], *(arm[column] for column in (5, 7, 8) for arm in (peer, ours))])
    rows = [row for row in table_rows(ROOT / "docs" / "comparison.md") if row[1] in tools.values()]
    shown = [[cell.replace(",", "") for cell in row[1:]] for row in rows]
    assert sorted(shown) == sorted(recorded) != []

    in_readme = [row for row in table_rows(ROOT / "README.md") if row[1] in tools.values()]
    assert in_readme
    for title, tool, *cells in in_readme:
        ratios = [
            [float(ours) / float(peer) for peer, ours in zip(figures[1::2], figures[2::2], strict=True)]
            for row, figures in zip(rows, shown, strict=True)
            if row[:2] == [title.removesuffix(", bf16"), tool]
        ]
        assert pytest.approx([float(cell.strip("x")) for cell in cells], rel=0.02) in ratios, title


def test_the_manual_shows_the_recorded_results():
    recorded = read_json(ROOT / "benchmarks" / "results" / "cpu.json")
    assert (ROOT / "benchmarks" / "results" / "cpu.md").read_text() == reports.markdown(recorded)
    rows = [line for line in (ROOT / "docs" / "results.md").read_text().splitlines() if re.match(r"\| \S+ x\d", line)]
    assert rows and set(rows) <= set(reports.markdown(recorded).splitlines())
