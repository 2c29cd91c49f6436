"""Find out what a finished run started from, and find its rows again, for commands that examine the run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ds_toolkit.checkpoints.finished import stored_record
from ds_toolkit.checkpoints.store import is_checkpoint
from ds_toolkit.config.settings import FLAGS, Settings, listed
from ds_toolkit.data.records import Source
from ds_toolkit.data.sources.readers import listed_source
from ds_toolkit.errors import UserError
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
_HOLDING_OUT = (
    *("train_file", "validation_split", "max_train_samples", "max_eval_samples", "sample_rows", "seed", "data_seed"),
    "task",
)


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

    def validation_flags(self) -> dict[str, Any]:
        """Return the flags that evaluate on the run's own validation files, or {} if it had none."""
        if "validation" not in self.record.get("data", {}) or self.settings.get("validation_split"):
            return {}
        return self._existing(self.flags("validation_file", *_DATASETS, *_READING))

    def any_rows_flags(self) -> dict[str, Any]:
        """Return the flags that evaluate on the run's validation files or else on its training rows, or {}."""
        if flags := self.validation_flags():
            return flags
        flags = self._existing(self.flags("train_file", *_DATASETS, *_READING))
        if "train_file" in flags:
            flags["validation_file"] = flags.pop("train_file")
        elif "dataset_name" in flags:
            flags["dataset_test_split"] = flags.pop("dataset_train_split", "train")
        else:
            return {}
        return flags

    def held_out_source(self, context: RunContext) -> Source:
        """Return the rows that the run held out with --validation_split. All ranks call this together."""
        flags = self._existing(self.flags(*_HOLDING_OUT, *_DATASETS, *_READING))
        flags |= {"model_name_or_path": self.name, "do_train": True, "do_eval": True, "global_batch_size": 1}
        with notices.held():
            settings = Settings.of(flags | {"trust_remote_code": context.settings.trust_remote_code})
            job = build_job(settings, context.strategy, context.world)
        assert job.validation is not None
        recorded = self.record["data"]
        if (len(job.rows), len(job.validation)) != (recorded["train"]["rows"], recorded["validation"]["rows"]):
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
