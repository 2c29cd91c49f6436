import pytest

from ds_toolkit.cli.main import main
from tests.support.ranks import Result, flags


@pytest.fixture
def plan(capsys):
    """Run `ds-toolkit plan` in this process."""

    def run(*words, **values):
        capsys.readouterr()
        return Result(main(["plan", *words, *flags(**values)]), *capsys.readouterr())

    return run
