"""What the property tests share: their settings, odd values, damage to files, and the test of a clear message."""

import io
import os
import re

import numpy as np
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st

from ds_toolkit.errors import LONGEST_MESSAGE, UserError

# `make fuzz` sets these.
_SCALE, _SEED = int(os.environ.get("FUZZ_SCALE", 1)), int(os.environ.get("FUZZ_SEED", 0))
# A sentence at the end, which says what to do. Which sentence is for the tests of each message to say.
_REMEDY = re.compile(r"[.?]\s+\S.*[.?]\Z", re.DOTALL)
# Advice for a programmer, which a library's message would bring along.
_LEAKS = ("sys.set_int_max_str_digits", "recursion depth", "index out of range")


def fuzzed(examples):
    """Run a property on this many examples, the same each time. Examples may share a folder, and overwrite it."""
    chosen = settings(max_examples=examples * _SCALE, deadline=None, database=None, suppress_health_check=HealthCheck)
    return lambda test: seed(_SEED)(chosen(test))


def outcome(read, *places):
    """What `read` returns, or its refusal, which must be short, name one of the places, and end with a remedy."""
    try:
        return read()
    except UserError as error:
        message = str(error)
        assert len(message) <= LONGEST_MESSAGE and _REMEDY.search(message), message
        assert not places or any(str(place) in message for place in places), message
        assert not any(leak in message for leak in _LEAKS), message
        return error


def saved(path, content):
    path.write_bytes(content.encode(errors="surrogatepass") if isinstance(content, str) else content)
    return path


def written(write, *arguments, **options):
    write(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def array_header(shape, is_by_column=False):
    return written(
        np.lib.format.write_array_header_1_0, {"descr": "<i8", "fortran_order": is_by_column, "shape": shape}
    )


def nested(levels, inmost=1):
    for _ in range(levels):
        inmost = [inmost]
    return inmost


ODD_TEXTS = [
    *("", " ", "auto", "none", "no", "true", "0", "-1", "1.5", "1e999", "nan", "²", "٣", "é", "a,b", "a\nb"),
    *("\0", "\ud800", "~nobody-here", "@", "/", "x" * 5000, "9" * 400, "9" * 400 + "GB", "[" * 2000, '{"a": [1]}'),
]
ODD_NUMBERS = [0, 1, -1, 2, 3, 0.5, 1e308, 2**63, 10**400, float("nan"), float("inf"), -float("inf")]
ODD_VALUES = [
    *(None, True, False, *ODD_NUMBERS, *ODD_TEXTS),
    *([], {}, [None], ["a"], [1, 2], [[]], [{}], [["a"]], {"a": None}, {"a": {"b": []}}, {"a": "[" * 2000}),
]
odd_values = st.sampled_from(ODD_VALUES)


def places_in(value, path=()):
    """The path of keys to each value inside this one."""
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, member in members:
        yield (*path, key)
        yield from places_in(member, (*path, key))


def replaced(value, path, new):
    """A copy with `new` at this path. What is in its way becomes a mapping."""
    if not path:
        return new
    key, *rest = path
    if isinstance(value, list) and isinstance(key, int):
        return [replaced(member, rest, new) if at == key else member for at, member in enumerate(value)]
    members = value if isinstance(value, dict) else {}
    return members | {key: replaced(members.get(key), rest, new)}


def each_mistake(document, more_places):
    """The document with each odd value at each of its places, and with one of each type at each further place."""
    for place in places_in(document):
        yield from (replaced(document, place, value) for value in ODD_VALUES)
    for place in more_places:
        yield from (replaced(document, place, value) for value in (True, 0, "x", "0", "9" * 400, [[]], {"a": {}}))


@st.composite
def mistyped(draw, documents, more_places=()):
    """One of these documents, with odd values at a few of its own places or of the further ones."""
    document = draw(st.sampled_from(documents))
    places = st.sampled_from([*places_in(document)]) | st.sampled_from(more_places or [*places_in(document)])
    for place in draw(st.lists(places, min_size=1, max_size=3)):
        document = replaced(document, place, draw(odd_values))
    return document


_SCRAPS = [
    *(bytes([byte]) for byte in b"\"'\\{}[],:;|#-\n\r\t \0\xff\xe9"),
    *(b"\xef\xbb\xbf", b"\xed\xa0\x80", b"\xc2\xa0", b"\\ud800", b"\\u0000", b"\\u-123", b"\\UFFFFFFFF"),
    *(b"NaN", b"-Infinity", b"1e999", b"9" * 5000, b"[" * 1100, b"null", b"//", b"/*", b"'''", b"```\n"),
]


@st.composite
def damaged(draw, files, scraps=()):
    """One of these files after a few accidents: cut short, a bit flipped, a piece lost, repeated or put in."""
    content = draw(st.sampled_from(files))
    content = content.encode() if isinstance(content, str) else content
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.sampled_from(range(len(content) + 1)))
        before, after, size = content[:at], content[at:], draw(st.integers(1, 24))
        match draw(st.sampled_from(["put", "put", "flip", "lose", "repeat", "cut"])):
            case "put":
                after = draw(st.sampled_from([*map(str.encode, scraps), *_SCRAPS])) + after
            case "flip":
                after = bytes(byte ^ 1 << size % 8 for byte in after[:1]) + after[1:]
            case "lose":
                after = after[size:]
            case "repeat":
                after = after[:size] + after
            case "cut":
                after = b""
        content = before + after
    return content


# Anchors, merges, tags and keys that are no text.
YAML_SCRAPS = [
    *("&a ", "*a", "*a ", "<<: *a\n", "<<: ", "? ", "~", "~: 1\n", "[a]: 1\n", "---\n", "%YAML 1.", "|\n", "= "),
    *(f"!!{kind} " for kind in ("int", "float", "bool", "null", "str", "binary", "timestamp", "set", "omap", "map")),
    *("!!seq ", "!!merge ", "!!python/name:len ", "!mine ", "2020-13-45", "0x", "0b_", "1:2:3", "²"),
]
