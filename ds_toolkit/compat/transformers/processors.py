"""Loading a processor for images alone."""

from typing import Any
from unittest.mock import patch

from transformers import AutoProcessor, ProcessorMixin

_VIDEO = "video_processor"


def load_processor(name: str, **options: Any) -> Any:
    """Load a processor without its part for videos, which needs torchvision even where no video is ever read."""
    stock = dict(vars(ProcessorMixin))
    attributes, resolve = (stock[name].__func__ for name in ("get_attributes", "_resolve_subprocessors"))

    def resolve_others(kind: Any, *arguments: Any, **values: Any) -> Any:
        others = [each for each in attributes(kind) if each != _VIDEO]
        with patch.object(kind, "get_attributes", lambda: others):
            parts, rest = resolve(kind, *arguments, **values)
        return parts | ({_VIDEO: None} if _VIDEO in attributes(kind) else {}), rest

    def start_unchecked(processor: Any, *arguments: Any, **values: Any) -> None:
        check = processor.check_argument_for_proper_class
        with patch.object(processor, "check_argument_for_proper_class", lambda n, v: n == _VIDEO or check(n, v)):
            stock["__init__"](processor, *arguments, **values)

    with patch.multiple(ProcessorMixin, _resolve_subprocessors=classmethod(resolve_others), __init__=start_unchecked):
        return AutoProcessor.from_pretrained(name, **options)
