"""Read a YAML or JSON file of settings."""

import json
import logging
import re
from collections import Counter
from pathlib import Path
from typing import Any

from ds_toolkit.config.limits import MOST_BYTES, require_within_limits, too_deep, whole_number
from ds_toolkit.config.yaml_loader import load_yaml
from ds_toolkit.errors import UserError, first_line, shortened
from ds_toolkit.utils.files import read_settings_text, require_file

logger = logging.getLogger(__name__)

SUFFIXES = (".yaml", ".yml", ".json")


def read_mapping(path: str) -> dict[str, Any]:
    """Return a file's top-level mapping, with underscores for the dashes in its keys."""
    if Path(path).suffix.lower() not in SUFFIXES:
        raise UserError(f"{path} follows no flag, and is not a .yaml or .json settings file. Quote values with spaces.")
    require_file(path, "The settings file")
    text = read_settings_text(path, MOST_BYTES)
    # Text that is copied from a web page may have no-break spaces where YAML needs plain spaces.
    text = re.sub(r"(?m)^[ \xa0]*(?:-|[\w-]+:)?[ \xa0]*", lambda lead: lead[0].replace("\xa0", " "), text)
    is_json = path.lower().endswith(".json")
    content = _load_json(text, path) if is_json else load_yaml(text, path, "Correct it.", keeps_text=True)
    if not isinstance(content, dict):
        raise UserError(f"{path} must map flag names to values. Write lines such as `learning_rate: 1e-4`.")
    return {key.replace("-", "_"): value for key, value in content.items()}


def _load_json(text: str, path: str) -> Any:
    repeated: list[str] = []

    def noting_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        repeated.extend(key for key, count in Counter(key.replace("-", "_") for key, _ in pairs).items() if count > 1)
        return dict(pairs)

    try:
        content = json.loads(text, object_pairs_hook=noting_repeats, parse_int=whole_number)
    except RecursionError:
        raise too_deep(path) from None
    except ValueError as error:
        raise UserError(f"{path}: {first_line(error)}. Correct it.") from None
    require_within_limits(content, path)
    if repeated:
        logger.info(f"{path} sets {shortened(', '.join(repeated))} twice. The later value counts.")
    return content
