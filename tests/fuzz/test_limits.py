"""Input far past each limit is refused by a process whose memory and CPU time are capped.

`pytest tests/fuzz/test_limits.py -s` prints what each refusal took.
"""

import gc
import gzip
import json
import multiprocessing
import resource
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from ds_toolkit.cli.flags import settings_from
from ds_toolkit.config.deepspeed import user_file
from ds_toolkit.config.parallelism import read_device_map
from ds_toolkit.data.fields import BadRowError, integers_in
from ds_toolkit.data.sources.readers import file_source
from ds_toolkit.errors import UserError
from tests.fuzz.support import array_header, outcome, saved

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
MIB = 2**20


class Cap(NamedTuple):
    """What a process may use: address space beyond what it starts with, and seconds of CPU."""

    megabytes: int
    seconds: int


# Cases that need more than the small cap are `exhaustive`.
SMALL, LARGE, OBJECT = Cap(128, 5), Cap(256, 20), Cap(768, 20)


def answer_under(cap, read):
    """The refusal that `read` ends in. A forked process has imported everything, and starts with no CPU time used."""

    def run():
        gc.freeze()
        most_bytes = psutil.Process().memory_info().vms + cap.megabytes * MIB
        for kind, most in (("CORE", 0), ("AS", most_bytes), ("CPU", cap.seconds)):
            resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (most, most))
        answers.put((str(outcome(read)), time.process_time()))

    context = multiprocessing.get_context("fork")
    answers, process = context.SimpleQueue(), context.Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == 0, f"it failed, or went past {cap}"
    answer, seconds = answers.get()
    print(f" {seconds:.2f} s under {cap}")
    return answer


def bomb(start, piece, megabytes=4096):
    """Makes a gzip file that unpacks to `start`, and then to `piece` again and again."""
    return lambda: gzip.compress(start.encode()) + gzip.compress(piece.encode() * (MIB // len(piece))) * megabytes


def ladder(first, rung):
    """YAML in which each of thirty values holds the one before it twice."""
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {rung % f'*a{n}, *a{n}'}\n" for n in range(30))


def read_cell(path):
    try:
        return len(integers_in({"ids": Path(path).read_text()}, "ids"))
    except BadRowError as problem:
        raise UserError(f"{problem}. Correct it.") from None


# By a file's stem.
READERS = {
    "run": lambda path: settings_from({"file": path}),
    "ds": user_file.read,
    "map": read_device_map,
    "rows": lambda path: sum(1 for _ in file_source(path, "--train_file").read()),
    "cell": read_cell,
}


def case(label, name, make, phrase, cap=SMALL):
    return pytest.param(name, make, phrase, cap, id=label, marks=[pytest.mark.exhaustive] * (cap != SMALL))


def many_keys(count):
    return "".join(f"key{at}: 1\n" for at in range(count))


LONG_ROW, DEEP = "more than 16,777,216 characters", "more than 50 levels"
CASES = [
    case("settings-levels-yaml", "run.yaml", lambda: "a: " + "[" * MIB, DEEP),
    case("settings-levels-json", "run.json", lambda: "[" * MIB, DEEP),
    case("settings-values-json", "run.json", lambda: json.dumps({"a": [0] * 200_000}), "100,000 values"),
    case("settings-values-yaml", "run.yaml", lambda: "- a\n" * (MIB - 1), "100,000 values", LARGE),
    case("settings-aliases", "run.yaml", lambda: ladder("x", "[%s]"), "aliases written out"),
    case("settings-merges", "run.yaml", lambda: ladder("{x: 1}", "{<<: [%s]}"), "aliases written out"),
    case("settings-long-alias", "run.yaml", lambda: f"seed: [&a {'x' * 50_000}{', *a' * 5000}]", "characters"),
    case("settings-digits-json", "run.json", lambda: '{"seed": ' + "9" * MIB + "}", "100 digits"),
    case("settings-digits-yaml", "run.yaml", lambda: "seed: !!int 1" + ":1" * 500_000, "100 digits", LARGE),
    case("settings-late-repeat", "run.yaml", lambda: many_keys(49_000) + "key48999: 2", "set twice", LARGE),
    case("settings-unknown-keys", "run.yaml", lambda: many_keys(49_000), "and 48,980 more", LARGE),
    case("settings-spaces", "run.json", lambda: " " * MIB, "Expecting value"),
    case("settings-open-fence", "run.json", lambda: "```\n" + "\n" * 200_000, "Expecting value"),
    case("deepspeed-bytes", "ds.json.gz", bomb("{", " "), "65,536 bytes"),
    case("deepspeed-levels", "ds.json", lambda: '{"wandb": ' + "[" * 60_000, DEEP),
    case("deepspeed-digits", "ds.json", lambda: '{"steps_per_print": ' + "9" * 60_000 + "}", "100 digits"),
    case("map-bytes", "map.yaml.gz", bomb("{0: [", "0, "), "4,194,304 bytes"),
    case("map-levels", "map.yaml", lambda: "{0: " + "[" * MIB, DEEP),
    case("map-aliases", "map.yaml", lambda: ladder("0", "[%s]"), "aliases written out"),
    case("rows-levels", "rows.json", lambda: '[{"text": [1, ' + "[" * 4 * MIB, "more than 100 levels"),
    case("rows-digits", "rows.json", lambda: '[{"text": ' + "9" * MIB + "}]", "4,300 digits"),
    case("rows-columns", "rows.csv", lambda: "text," + "a," * 200_000 + "\n1\n", "100,000 columns"),
    case("rows-tokens", "rows.npy", lambda: array_header((1, 2**40)), "16,777,216 tokens"),
    case("rows-fortran", "rows.npy", lambda: array_header((2**30, 8), is_by_column=True), "Fortran order"),
    case("rows-endless-text", "rows.txt.gz", bomb("", "x"), LONG_ROW),
    case("rows-endless-cell", "rows.csv.gz", bomb("text,label\n", "x"), LONG_ROW, LARGE),
    case("rows-endless-header", "rows.csv.gz", bomb("", "a,"), LONG_ROW, LARGE),
    case("rows-endless-json-line", "rows.jsonl.gz", bomb('{"text": "a"}\n{"text": "', "x"), LONG_ROW, LARGE),
    case("rows-endless-json-string", "rows.json.gz", bomb('[{"text": "', "x"), LONG_ROW, LARGE),
    case("rows-endless-comment", "rows.json.gz", bomb("[ // ", "x"), LONG_ROW, LARGE),
    case("rows-endless-object", "rows.json.gz", bomb('{"rows": "', "x"), "134,217,728 characters", OBJECT),
    # A file with lines may be read to its end, so these are only larger than the memory.
    case("rows-endless-blank-lines", "rows.json.gz", bomb("[", " " * 99 + "\n", 300), "cut short", LARGE),
    case("rows-open-quote", "rows.csv.gz", bomb('text,label\n"', "x" * 99 + "\n", 300), LONG_ROW, LARGE),
    case("rows-cells-over-lines", "rows.csv.gz", bomb("text,label\n", '"' + "x" * 99 + '\n",', 300), LONG_ROW, LARGE),
    case("rows-long-first-lines", "rows.csv.gz", bomb("text,label\n", "x" * (MIB - 1) + "\n", 300), "1 cells", LARGE),
    case("rows-after-fence", "rows.csv.gz", bomb("```\ntext,label\n```\n", " " * 999 + "\n", 300), "1 cells", LARGE),
    case("rows-long-quoted-cell", "rows.tsv", lambda: f'text\tlabel\n"{"x" * 15 * MIB}"\t1\n1\n', "1 cells", LARGE),
    case("cell-python", "cell.txt", lambda: f"[{'1 ' * 7 * MIB}]", "must be a list"),
    case("cell-open-quotes", "cell.txt", lambda: "[" + "\\'" * 200_000 + "]", "must be a list"),
]


@pytest.mark.parametrize(("name", "make", "phrase", "cap"), CASES)
def test_a_file_past_a_limit_is_refused_under_a_cap(name, make, phrase, cap, tmp_path):
    path = saved(tmp_path / name, make())
    assert phrase in answer_under(cap, lambda: READERS[name.partition(".")[0]](str(path)))


@pytest.mark.parametrize("name", ["run.yaml", "run.json", "ds.json", "map.yaml"])
def test_a_huge_file_and_a_device_are_refused_unread(name, tmp_path):
    path, read = tmp_path / name, READERS[name.partition(".")[0]]
    with path.open("wb") as sparse:
        sparse.truncate(4096 * MIB)
    assert "too many for settings" in answer_under(SMALL, lambda: read(str(path)))
    path.unlink()
    path.symlink_to("/dev/zero")
    assert "a pipe or a device" in answer_under(SMALL, lambda: read(str(path)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("greed", [lambda: len(bytes(200 * MIB)), lambda: sum(range(2**60))], ids=["memory", "time"])
def test_the_caps_are_enforced(greed):
    with pytest.raises(AssertionError, match="went past"):
        answer_under(SMALL, greed)
