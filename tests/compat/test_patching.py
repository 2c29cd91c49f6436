"""A patch fails when its target is gone, and only compat uses the libraries' private names."""

import ast
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import ds_toolkit
from ds_toolkit.compat.patching import patch_for_good, patched
from ds_toolkit.compat.torch.tensor_memory import TensorLedger

PACKAGE = Path(ds_toolkit.__file__).parent
NAMED_TUPLE_MEMBERS = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}


def test_patched_restores_the_original_even_after_an_error():
    layer = nn.Identity()
    with pytest.raises(ZeroDivisionError), patched(layer, "forward", lambda value: 1 / value):
        assert layer(2) == 0.5
        layer(0)
    assert layer(2) == 2 and "forward" not in vars(layer)


def test_patch_for_good_stays():
    layer = nn.Identity()
    patch_for_good(layer, "forward", lambda value: -value)
    assert layer(2) == -2


@pytest.mark.parametrize(
    ("owner", "title"),
    [
        (nn.functional, "torch.nn.functional"),
        (nn.Linear, "Linear"),
        (nn.Identity(), "Identity"),
        (TensorLedger, "TensorLedger"),
    ],
    ids=["module", "class", "object", "our subclass"],
)
def test_a_missing_target_is_named_with_its_library_and_version(owner, title):
    message = re.escape(f"torch {torch.__version__} has no `{title}.renamed`")
    with pytest.raises(RuntimeError, match=message), patched(owner, "renamed", None):
        pass
    with pytest.raises(RuntimeError, match=message):
        patch_for_good(owner, "renamed", None)
    assert not hasattr(owner, "renamed")


def foreign_private_names(source):
    """Return the private names that the source takes from anywhere but itself, ds_toolkit or the standard library."""
    defined, used = set(NAMED_TUPLE_MEMBERS), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self" | "cls") | ast.Call(func=ast.Name(id="super"))):
                pass
            case ast.Attribute(value=ast.Name(id=owner)) if owner in sys.stdlib_module_names:
                pass
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr" | "patched" | "patch_for_good")):
                if isinstance(node.args[1], ast.Constant):
                    used.add(node.args[1].value)
            case ast.ImportFrom(module=module, names=aliases) if not module.startswith("ds_toolkit"):
                used.update(module.split("."), (alias.name for alias in aliases))
            case ast.Import(names=aliases):
                used.update(part for alias in aliases for part in alias.name.split("."))
    return {name for name in used - defined if name.startswith("_") and not name.endswith("__")}


@pytest.mark.parametrize(
    "source",
    ["from torch._x import y", "from torch import _x", "import torch._x", "model.config._x", "getattr(model, '_x', 0)"],
)
def test_a_private_name_is_found_in_any_form(source):
    assert foreign_private_names(source) == {"_x"}


def test_only_compat_uses_private_names_of_libraries():
    outside = (path for path in PACKAGE.rglob("*.py") if PACKAGE / "compat" not in path.parents)
    found = {str(path.relative_to(PACKAGE)): foreign_private_names(path.read_text()) for path in outside}
    assert {path: names for path, names in found.items() if names} == {}
