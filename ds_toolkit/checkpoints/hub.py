"""Implement --push_to_hub: upload the finished model, its model card and its loss curve in one commit."""

import fnmatch
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HTTPError

from ds_toolkit.checkpoints.local_paths import is_hub_name, without_local_paths
from ds_toolkit.checkpoints.output_folder import ADAPTER_CONFIG, MODEL_FILES, card_names, is_generated_card
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import ToolkitError, UserError, first_line
from ds_toolkit.models.stored.files import read_model_json


@contextmanager
def _explaining_hub_errors(error_class: type[ToolkitError], failure: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, HTTPError) as error:
        raise error_class(f"{failure}: {first_line(error)}. {remedy}") from error


def _require_base_on_hub(settings: Settings) -> None:
    """Refuse to upload an adapter whose base model is not on the hub, since no other machine could load it."""
    base = settings.model_name
    if settings.model_name_or_path and (adapter := read_model_json(base, ADAPTER_CONFIG)):
        base = adapter["base_model_name_or_path"]
    elif not settings.lora_rank:
        return
    if settings.config_name or not is_hub_name(base):
        raise UserError(
            f"An adapter needs its base model to load, and {base} is not a model of the hub. Give the base by its name "
            "on the hub. Or drop --push_to_hub, and upload the merged model with `ds-toolkit export` and `hf upload`."
        )


@dataclass(frozen=True)
class Repository:
    """A model repository on the hub that this run may write to."""

    name: str
    revision: str | None

    @classmethod
    def create(cls, settings: Settings, folder: Path) -> "Repository":
        """Create or find the repository. Call this before training, so that a wrong name or token fails early."""
        _require_base_on_hub(settings)
        api, name = HfApi(), settings.hub_model_id or folder.resolve().name
        remedy = "Check --hub_model_id, and set HF_TOKEN to a token that may write."
        with _explaining_hub_errors(UserError, f"Cannot push to {name}", remedy):
            # `private` applies only to a new repository. A repository that exists keeps its visibility.
            name = api.create_repo(name, private=settings.hub_private_repo is not False, exist_ok=True).repo_id
            api.auth_check(name, write=True)
            if settings.hub_private_repo and not api.model_info(name).private:
                raise UserError(f"{name} exists and is public. Make it private, or choose another --hub_model_id.")
            if settings.hub_revision:
                api.create_branch(name, branch=settings.hub_revision, exist_ok=True)
        return cls(name, settings.hub_revision)

    def push(self, folder: Path, files: list[Path], card: Path, message: str) -> str:
        """Upload `files` from `folder`, with the model card, in one commit. Return the commit's URL.

        Paths on this machine are removed from the content of the uploaded JSON files.
        """
        api, remedy = HfApi(), f"The model is whole in {folder}. Upload it with `hf upload`."
        with (
            _explaining_hub_errors(ToolkitError, f"Cannot push to {self.name}", remedy),
            tempfile.TemporaryDirectory() as scratch,
        ):
            remote_files = api.list_repo_files(self.name, revision=self.revision)

            def may_write_card(name: str) -> bool:
                return name not in remote_files or is_generated_card(
                    Path(api.hf_hub_download(self.name, name, revision=self.revision, cache_dir=scratch))
                )

            added = {path.as_posix(): without_local_paths(folder / path) or folder / path for path in files}
            added[next(filter(may_write_card, card_names()))] = card
            # Delete an earlier model's files: `from_pretrained` would load an old index or adapter in place of the new
            # model. The repository's history still has them.
            stale = {
                name
                for pattern in (*MODEL_FILES, "*.index.json")
                for name in fnmatch.filter(remote_files, pattern)
                if "/" not in name
            }
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationAdd(name, content) for name, content in added.items()),
                *(CommitOperationDelete(name) for name in sorted(stale - added.keys())),
            ]
            return str(
                api.create_commit(self.name, operations, commit_message=message, revision=self.revision).commit_url
            )
