"""The trainer stays a thin layer on the Hugging Face Trainer."""

import ast
from pathlib import Path

import transformers

import ds_toolkit
from ds_toolkit.train.trainer import StepTrainer


def _classes():
    for path in Path(ds_toolkit.__file__).parent.rglob("*.py"):
        yield from (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ClassDef))


def test_only_three_private_methods_of_the_trainer_are_overridden():
    subclasses = {node.name for node in _classes() for base in node.bases if ast.unparse(base).endswith("Trainer")}
    ours = [owner for owner in StepTrainer.__mro__ if owner.__module__.startswith("ds_toolkit")]
    assert subclasses == {owner.__name__ for owner in ours}
    private = {name for owner in ours for name in vars(owner) if name.startswith("_") and not name.startswith("__")}
    assert private & set(vars(transformers.Trainer)) == {"_prepare_for_training", "_run_epoch", "_load_best_model"}
