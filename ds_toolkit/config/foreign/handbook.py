"""Convert the parts of a settings file that are specific to Hugging Face's alignment-handbook.

These are the key `dataset_mixer`, and the defaults that are built into the handbook's training scripts.
"""

from ds_toolkit.config.foreign.conversion import Conversion, Dataset, is_local, typed
from ds_toolkit.errors import UserError

MIXER = "dataset_mixer"


def convert_mixer(file: Conversion, evaluates: bool) -> None:
    """Convert the alignment-handbook's `dataset_mixer`, which maps each dataset to a fraction, to our data flags.

    Training uses that fraction of each dataset's training splits, starting at the first row. Validation uses all rows
    of the test splits.
    """
    datasets = _datasets(file)
    splits = file.take("dataset_splits", list[str], ["train", "test"])
    training = [split for split in splits if "train" in split]
    test = [split for split in splits if "train" not in split]
    if unknown := [split for split in test if "test" not in split]:
        raise UserError(f"dataset_splits has {unknown[0]!r}, which is named neither train nor test. Remove it.")
    if trained := _in_splits([dataset for dataset in datasets if dataset.weight], training):
        is_one_source = len({dataset.name for dataset in trained}) == 1 and not trained[0].is_local
        file.set_data(MIXER, list(map(file.first_rows, trained)) if is_one_source else trained)
    if test and (file.take("do_eval", bool) or evaluates):
        file.set_data(MIXER, _in_splits([dataset._replace(weight=1.0) for dataset in datasets], test), "validation")
    else:
        file.ignore({"do_eval", "eval_strategy", "evaluation_strategy", "eval_steps"}, "no validation rows are read")
        file.set(MIXER, do_eval=False)
    file.rename({"text_column": "dataset_text_field"})
    _as_in_scripts(file)


def _datasets(file: Conversion) -> list[Dataset]:
    mixer = file.take(MIXER, None)
    if not isinstance(mixer, dict) or not mixer:
        raise UserError(f"{MIXER} must map each dataset to its share, such as `org/name: 1.0`. Correct that.")
    configs = file.take("dataset_configs", None) or [None] * len(mixer)
    if not isinstance(configs, list) or len(configs) != len(mixer):
        raise UserError(f"dataset_configs must list one config for each dataset of {MIXER}. Correct that.")
    datasets = []
    for (name, given), config in zip(mixer.items(), configs, strict=True):
        share = typed(f"{MIXER}.{name}", given, float)
        if share is None or not share >= 0:
            raise UserError(f"{MIXER}.{name} is {given!r}. Give a share from 0 to 1.")
        # A single local folder is not treated as a file, because --dataset_name takes a folder too and can choose its
        # splits.
        is_file = len(mixer) > 1 and is_local(str(name))
        datasets.append(Dataset(str(name), is_file, typed("dataset_configs", config or None), weight=share))
    return datasets


def _in_splits(datasets: list[Dataset], splits: list[str]) -> list[Dataset]:
    return [dataset._replace(split="+".join(splits)) for dataset in datasets] if splits else []


def _as_in_scripts(file: Conversion) -> None:
    if "task" not in file.settings:
        # The scripts for supervised training and pre-training join all rows, and cut that text into sequences.
        file.assume(packing=True, long_rows="split")
    if file.take("auto_insert_empty_system_msg", bool, True):
        file.differences.append("A chat without a system turn gets no empty one, as it does in the handbook.")
    if "chat_template" not in file.settings:
        file.differences.append("A tokenizer without a chat template gets a plain one, and not Zephyr's.")
