"""Load a multimodal model's processor for text and images, without its video processor."""

from typing import Any

from transformers import AutoProcessor, ProcessorMixin

from ds_toolkit.compat.patching import patched

_VIDEO = "video_processor"


def load_processor(name: str, **options: Any) -> Any:
    """Load a processor without its video processor, which needs torchvision even if no video is ever read."""
    stock = dict(vars(ProcessorMixin))
    attributes, resolve = (stock[name].__func__ for name in ("get_attributes", "_resolve_subprocessors"))

    def resolve_others(kind: Any, *arguments: Any, **values: Any) -> Any:
        others = [part for part in attributes(kind) if part != _VIDEO]
        with patched(kind, "get_attributes", lambda: others):
            parts, rest = resolve(kind, *arguments, **values)
        return parts | ({_VIDEO: None} if _VIDEO in attributes(kind) else {}), rest

    def start_unchecked(processor: Any, *arguments: Any, **values: Any) -> None:
        check = processor.check_argument_for_proper_class
        with patched(processor, "check_argument_for_proper_class", lambda n, v: n == _VIDEO or check(n, v)):
            stock["__init__"](processor, *arguments, **values)

    with (
        patched(ProcessorMixin, "_resolve_subprocessors", classmethod(resolve_others)),
        patched(ProcessorMixin, "__init__", start_unchecked),
    ):
        return AutoProcessor.from_pretrained(name, **options)
