"""Find out what a finished run started from, and find its rows again, for commands that examine the run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ds_toolkit.checkpoints.finished import stored_record
from ds_toolkit.checkpoints.store import is_checkpoint
from ds_toolkit.config.settings import FLAGS, Settings, listed
from ds_toolkit.config.task_flags import BUILT_IN_TASKS, flags_of_task
from ds_toolkit.data.records import Source
from ds_toolkit.data.sources.readers import listed_source
from ds_toolkit.errors import UserError
from ds_toolkit.models.source import open_model
from ds_toolkit.report.records import data_record
from ds_toolkit.setup.job import build_job
from ds_toolkit.setup.rank import RunContext
from ds_toolkit.utils import notices
from ds_toolkit.utils.files import existing_paths

# The flags that say how the columns and the text of a data file are read.
_READING = (
    *("source_column", "target_column", "dataset_text_field", "text_columns", "image_folder"),
    *("encoding", "quoting", "document_per", "skip_bad_rows"),
)
_DATASETS = ("data_dir", "dataset_name", "dataset_config_name", "dataset_train_split", "dataset_test_split")
# The flags that decide which rows --validation_split holds out.
_HOLDING_OUT = ("validation_split", "max_train_samples", "sample_rows", "seed", "data_seed")


@dataclass(frozen=True)
class EarlierRun:
    """A model's name, and the run.json of the run that trained it. The record is empty if there is no such run."""

    name: str
    record: dict[str, Any]

    @classmethod
    def at(cls, name: str) -> "EarlierRun":
        folder = Path(name).parent if is_checkpoint(name) else Path(name)
        return cls(name, stored_record(folder) if folder.is_dir() else {})

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.record.get("settings", {}))

    def flags(self, *names: str) -> dict[str, Any]:
        """Return the run's values of those of these flags that it did not leave at their defaults."""
        values = self.settings
        return {name: values[name] for name in names if values.get(name) not in (None, FLAGS[name].default)}

    def task_flags(self) -> dict[str, Any]:
        """Return the run's --task and that task's own flags, such as --beta, or {} if the run is not known."""
        task, values = self.settings.get("task"), self.settings
        if task not in BUILT_IN_TASKS:
            return {}
        declared = flags_of_task(task).items()
        return {"task": task} | {
            name: values[name] for name, flag in declared if values.get(name) not in (None, flag.default)
        }

    def may_have_trained_on(self, held_out_by: "EarlierRun") -> bool:
        """Return whether this run trained on the files from which the other held rows out, and held out others."""
        files = ("train_file", *_DATASETS[:3])
        has_same_files = bool(self.record) and self.flags(*files) == held_out_by.flags(*files)
        return has_same_files and self._holding_out() != held_out_by._holding_out()

    def _holding_out(self) -> dict[str, Any]:
        flags = self.flags(*_HOLDING_OUT)
        seed = flags.pop("seed", FLAGS["seed"].default)
        return {"data_seed": seed} | flags

    def validation_flags(self) -> dict[str, Any]:
        """Return the flags that evaluate on the run's own validation files, or {} if it had none."""
        if "validation" not in self.record.get("data", {}) or self.settings.get("validation_split"):
            return {}
        return self._existing(self.flags("validation_file", *_DATASETS, *_READING))

    def any_rows_flags(self) -> dict[str, Any]:
        """Return the flags that evaluate on the run's validation files or else on its training rows, or {}."""
        if flags := self.validation_flags():
            return flags
        # One file stands for a streamed corpus, which may be too large to read.
        one_file = {"train_file": stream["first_file"]} if (stream := self.record.get("stream")) else {}
        flags = self._existing(self.flags("train_file", *_DATASETS, *_READING) | one_file)
        if "train_file" in flags:
            flags["validation_file"] = flags.pop("train_file")
        elif "dataset_name" in flags:
            flags["dataset_test_split"] = flags.pop("dataset_train_split", "train")
        else:
            return {}
        return flags

    def held_out_source(self, context: RunContext) -> Source:
        """Return the rows that the run held out with --validation_split. All ranks call this together."""
        names = (
            *_HOLDING_OUT,
            *_DATASETS,
            *_READING,
            "train_file",
            "max_eval_samples",
            "long_rows",
            "max_length",
            "global_batch_size",
        )
        flags = self._existing(self.flags(*names)) | self.task_flags()
        flags |= {"model_name_or_path": self.name, "trust_remote_code": context.settings.trust_remote_code}
        # run.json has the model's own limit as max_length if the flag was not given.
        if flags.get("max_length") == open_model(Settings.of(flags), with_tokenizer=False).position_limit:
            flags.pop("max_length", None)
        with notices.held():
            settings = Settings.of(flags | {"do_train": True, "do_eval": True})
            job = build_job(settings, context.strategy, context.world)
        assert job.validation is not None
        recorded, found = self.record["data"]["validation"], data_record(job.validation)
        # The run.json of an earlier release has no checksum.
        if any(recorded[key] != found[key] for key in recorded.keys() & {"rows", "checksum"}):
            raise UserError(
                f"{job.rows.source.name} has changed since {self.name} was trained, so its held-out rows cannot be "
                "found again. Give --validation_file."
            )
        held, folder = [record.fields for record in job.validation.records()], job.validation.source.folder
        return replace(listed_source(job.validation.source.name, held), folder=folder)

    def _existing(self, flags: dict[str, Any]) -> dict[str, Any]:
        for name in [*listed(flags.get("train_file")), *listed(flags.get("validation_file"))]:
            try:
                existing_paths(name, "")
            except UserError:
                raise UserError(
                    f"{self.name} read its rows from {name}, which is not there from this folder. Name rows with "
                    "--validation_file."
                ) from None
        return flags
