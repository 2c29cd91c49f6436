"""A sample of the table of architectures. `make architectures` runs all of it."""

import pytest

from ds_toolkit.config.exclusions import EXCLUSIONS, EXCLUSIVE_FLAGS, REQUIREMENTS, TRAINING_ONLY
from tests import architectures
from tests.support import tiny
from tests.support.ranks import ROOT, exhaustive


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "column"),
    [
        *(("qwen3_5", "pipeline"), ("qwen2_5_vl", "zero3"), exhaustive("falcon_h1", "pipeline")),
        *(exhaustive("qwen3_next", "single"), exhaustive("inkling_text", "QLoRA")),
        *(exhaustive("mamba2", "QLoRA"), exhaustive("llama4_text", "QLoRA"), exhaustive("deepseek_v3", "experts")),
        # A table of positions that is built frozen, a part that is imported late, and a layer that is never called.
        *(exhaustive("marian", "zero3"), exhaustive("mistral3", "zero3"), exhaustive("gemma3n_text", "QLoRA")),
        # A table of positions that is computed from its shape, and experts that are modules.
        *(exhaustive("pegasus", "zero3"), exhaustive("switch_transformers", "zero3")),
    ],
)
def test_a_cell_is_exact(kind, column, tmp_path):
    record = architectures.train(kind, column, tmp_path)
    assert type(record) is dict and (record["plan"] or column != "single")


def test_the_page_has_every_architecture_and_no_failure():
    page = (ROOT / "docs" / "architectures.md").read_text()
    assert page.startswith("# ") and all(f"| {kind} |" in page for kind in tiny.KINDS) and "FAILED" not in page


def exclusions_as_markdown():
    """Return the table for docs/strategies.md."""
    required = REQUIREMENTS | {"do_train": tuple(TRAINING_ONLY)}
    rows = [
        ("This", "does not go with", "since"),
        ("---", "---", "---"),
        *(
            (row.feature.name, ", ".join(other.name for other in row.others), row.reason)
            for row in (*EXCLUSIONS, *EXCLUSIVE_FLAGS)
        ),
        *(
            (", ".join(f"--{name}" for name in names), f"a run without --{flag}", "it would do nothing")
            for flag, names in required.items()
        ),
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_manual_has_the_table_of_exclusions():
    assert exclusions_as_markdown() in (ROOT / "docs" / "strategies.md").read_text()
