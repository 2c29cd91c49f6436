"""The declared version ranges end at the versions that `make test-versions` tests, and its ranks use those."""

import configparser
import importlib
import json
import os
import pkgutil

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from ds_toolkit import compat
from ds_toolkit.compat.torch.compiler import compiler_settings
from ds_toolkit.utils import torch_build
from tests.support.ranks import ROOT, on_ranks


def pinned_versions(version_set):
    lines = (ROOT / "constraints" / f"{version_set}.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


def test_each_range_ends_at_the_tested_versions():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    requirements = map(Requirement, setup["options"]["install_requires"].split())
    ranges = {requirement.name: requirement.specifier for requirement in requirements}
    oldest, newest = pinned_versions("oldest"), pinned_versions("newest")
    assert oldest.keys() == newest.keys()
    for name in oldest:
        last = Version(newest[name])
        assert ranges[name] == f">={oldest[name]},<{last.major}.{last.minor + 1}"
    assert tuple(Version(pins["torch"]).release[:2] for pins in (oldest, newest)) == torch_build.SUPPORTED


def test_the_private_imports_and_compiler_options_exist():
    for module in pkgutil.walk_packages(compat.__path__, f"{compat.__name__}."):
        importlib.import_module(module.name)
    with compiler_settings(is_selective=True):
        pass


def print_imported_versions(names):
    print(json.dumps({name: Version(importlib.import_module(name).__version__).public for name in names}))


@pytest.mark.slow
@pytest.mark.skipif("VERSION_SET" not in os.environ, reason="only `make test-versions` chooses a set of versions")
def test_ranks_import_the_chosen_versions():
    pins = pinned_versions(os.environ["VERSION_SET"])
    out = on_ranks(print_imported_versions, [list(pins)], ranks=2).succeeded().out
    imported, _ = json.JSONDecoder().raw_decode(out)
    assert imported == pins
