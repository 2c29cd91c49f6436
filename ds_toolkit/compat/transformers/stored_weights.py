"""Map a file's tensors to a model's parameter names as transformers and peft would, but without loading them.

Neither library has a public function for that.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import MagicMock

from peft import set_peft_model_state_dict
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from ds_toolkit.compat.patching import patched


def as_transformers_loads(
    model: Any, readers: Mapping[str, Callable[[], Tensor]], wanted_names: Collection[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Yield (name, tensor) for each stored tensor, renamed and fused as `from_pretrained` would do for this model.

    `readers` maps each key in the files to a function that reads the tensor. A key that matches nothing in the model
    keeps its name. To read only some tensors, give their names in the model as `wanted_names`.
    """
    transforms, places, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    conversions: dict[str, Any] = {}
    for key in sorted(readers, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, places)
        if name not in places:
            name, pattern = key, None
        if wanted_names is not None and name not in wanted_names:
            continue
        if pattern is None:
            yield name, readers[key]()
        else:
            if name not in conversions:
                conversions[name] = copy.deepcopy(by_pattern[pattern])
            conversions[name].add_tensor(name, key, pattern, readers[key])
    for first_name, conversion in conversions.items():
        for name, tensor in conversion.convert(first_name, model=model, config=model.config).items():
            yield name, tensor[0] if isinstance(tensor, list) else tensor


def as_peft_loads(model: Any, stored: Mapping[str, Tensor], adapter: str) -> dict[str, Tensor]:
    """Rename the tensors of an adapter's file to their names in the model, as peft does when it loads the file.

    Return the renamed tensors. The model is not changed.
    """
    load = MagicMock()
    with patched(model, "load_state_dict", load):
        set_peft_model_state_dict(model, dict(stored), adapter_name=adapter)
    return dict(load.call_args.args[0])


def saving_every_weight(model: Any) -> AbstractContextManager[Any]:
    """Make `save_pretrained` also write weights that the class treats as constant, such as Marian's position table."""
    return patched(model, "_keys_to_ignore_on_save", None) if isinstance(model, PreTrainedModel) else nullcontext()
