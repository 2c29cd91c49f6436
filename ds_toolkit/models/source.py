"""Open a model without loading its weights: read its config and its tokenizer, and find its files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from ds_toolkit.compat.transformers.processors import load_processor
from ds_toolkit.config.exclusions import ALL_WEIGHTS, FOUR_BITS, refuse_conflicts
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError, first_line, suggestion
from ds_toolkit.models.heads import Head, is_classifier, label_head, language_head
from ds_toolkit.models.inspect.noise import is_noise_rate
from ds_toolkit.models.quantisation import RECORD, Quantisation, is_4bit
from ds_toolkit.models.stored import cross_encoder
from ds_toolkit.models.stored.adapter_base import hub_revision, require_same_base
from ds_toolkit.models.stored.files import commit_of, fetch_optional_files, find_file, read_model_json
from ds_toolkit.models.stored.inputs import StoredInputs
from ds_toolkit.models.stored.sentence import SentenceRecipe
from ds_toolkit.models.stored.speech import SpeechRecipe
from ds_toolkit.utils.files import open_text, require_file

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt", "*.model")
_OPTIONAL_TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "chat_template.jinja"),
    *("special_tokens_map.json", "added_tokens.json"),
)
# These formats are dequantised on loading, because their kernels have no backward pass. GPT-OSS and DeepSeek-V3 are
# published in them.
_DEQUANTISED = ("mxfp4", "fp8")
_PROCESSOR_FILES, _TRAINED_ON_IMAGES = ("processor_config.json", "preprocessor_config.json"), "ds_toolkit_images"
_STORAGE_KEYS = ("dtype", "quantization_config")


@dataclass(frozen=True)
class ModelSource:
    """A model's config and tokenizer, and where its weights are."""

    # The folder or hub name of the weights; for an adapter, of its base model. None means random weights.
    weights: str | None
    adapter: str | None
    config: PreTrainedConfig
    # None if there is only a config. The rows must then be tokenised already.
    tokenizer: PreTrainedTokenizerBase | None
    # The head to build. It starts as the stored model's head, and the job's task may replace it.
    head: Head
    sentence: SentenceRecipe | None = None
    # Whether a stored classifier's last layer must be replaced, because it was trained on other labels.
    replaces_head: bool = False
    # The folder of the checkpoint that the run resumes from. The run keeps that checkpoint's class labels.
    resumed: str | None = None
    quantisation: Quantisation | None = None
    # The `quantization_config` with which transformers reads the files. `config` describes the unquantised model.
    stored_quantisation: dict[str, Any] | None = None
    # Whether the stored config has `output_router_logits`, which is off in `config` while the model trains.
    outputs_router_logits: bool = False
    # The model's processor, in a run with images.
    processor: Any = None
    # Whether to load the vision tower even if transformers has a text-only class for the model.
    keeps_tower: bool = False
    # The name or path that the model was opened with. None for a model object that the user passed in.
    name: str | None = None
    # The hub commit of the weights. For an adapter object that the user passed in, its recorded base revision.
    revision: str | None = None
    # Only for Whisper: how it hears audio, and the tokens that start a transcript.
    speech: SpeechRecipe | None = None

    @property
    def auto_class(self) -> Any:
        if self.keeps_tower and self.head is Head.CAUSAL_LM:
            return transformers.AutoModelForImageTextToText
        return self.head.auto_class(self.config)

    @property
    def stored_inputs(self) -> StoredInputs:
        return StoredInputs.of(self.tokenizer, self.config, self.head)

    @property
    def takes_images(self) -> bool:
        return type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and self.head.generates

    @property
    def is_encoder(self) -> bool:
        """Whether the model is a bidirectional encoder, such as BERT.

        transformers can also run BERT and similar architectures as causal language models. If the config asks for that,
        by setting `is_decoder` or `causal`, the model is not an encoder.
        """
        config = self.config
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
        return is_masked and not (getattr(config, "is_decoder", False) or getattr(config, "causal", False))

    @property
    def model_vocabulary(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    @property
    def vocabulary(self) -> int:
        """The number of rows that the embeddings need, including added tokens."""
        return max(self.model_vocabulary, len(self.tokenizer) if self.tokenizer is not None else 0)

    @property
    def position_limit(self) -> int | None:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Turn any failure of transformers to find or read a model's files into one `UserError`."""
    if name.startswith((".", "/", "~")) and not Path(name).exists():
        raise UserError(f"Cannot load the {what} {name}: there is no such folder. Check the path.")
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        remedy = "Give a hub name or a folder written by `save_pretrained`; a private model needs HF_TOKEN."
        if "trust_remote_code" in str(error):
            remedy = "If you trust that code, add --trust_remote_code."
        elif isinstance(error, ImportError):
            remedy = "Install what is missing."
        elif isinstance(error, OSError) and not Path(name).exists():
            raise UserError(
                f"Cannot load the {what} {name}: there is no such folder, and the hub did not give it "
                f"({first_line(error)}). {remedy}"
            ) from error
        raise UserError(f"Cannot load the {what} {name}: {first_line(error)}. {remedy}") from error


def open_model(settings: Settings, with_tokenizer: bool = True) -> ModelSource:
    """Read the config and the tokenizer of the model or adapter that the settings name. No weights load."""
    name = settings.model_name
    assert name, "a default model is filled in before this"
    options: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
    with loading("model", name):
        adapter = read_model_json(name, "adapter_config.json") if settings.model_name_or_path else None
    base = str(adapter["base_model_name_or_path"]) if adapter else None
    if base and settings.lora_rank:
        raise UserError(f"{name} is an adapter already. Drop --lora_rank to train it further, or export it first.")
    recorded = adapter.get("revision") if adapter else None
    with loading("adapter's base model" if base else "model", base or name):
        # Pin one commit, so that all files match even if the model on the hub changes during the run.
        revision = commit_of(base or name, hub_revision(recorded) or settings.hub_commits.get(name))
        config = AutoConfig.from_pretrained(base or name, revision=revision, **options)
        if with_tokenizer and not settings.config_name:
            fetch_optional_files(base or name, ["generation_config.json"], revision)
    if base:
        require_same_base(name, base, recorded)
    with loading("model", name):
        own = AutoConfig.from_pretrained(name, **options) if base and find_file(name, "config.json") else config
        if is_classifier(own):
            # The adapter's config has the labels of its head, but only the base's config says how the weights are
            # stored.
            vars(own).update({key: value for key, value in vars(config).items() if key in _STORAGE_KEYS})
            config = own
        own_revision = None if base else revision
        has_no_recipe = settings.config_name or is_classifier(config)
        sentence = None if has_no_recipe else SentenceRecipe.stored_in(name, own_revision)
    if settings.disable_dropout:
        _disable_dropout(config)

    tokenizer = None
    candidates = [settings.tokenizer_name] if settings.tokenizer_name else filter(None, (name, base))
    if with_tokenizer and (candidate := next(filter(may_hold_tokenizer, candidates), None)):
        candidate_revision = revision if candidate == (base or name) else None
        with loading("tokenizer", candidate):
            fetch_optional_files(candidate, _OPTIONAL_TOKENIZER_FILES, candidate_revision)
            tokenizer = AutoTokenizer.from_pretrained(candidate, revision=candidate_revision, **options)
        adapt_tokenizer(tokenizer, settings)
    elif with_tokenizer and (settings.tokenizer_name or settings.add_tokens):
        raise UserError(f"{settings.tokenizer_name or name} holds no tokenizer. Name one with --tokenizer_name.")
    weights = None if settings.config_name else base or name
    # An adapter records its base's path, which must be valid from any working directory.
    weights = str(Path(weights).resolve()) if weights and Path(weights).exists() else weights
    head = label_head(config.architectures) or (Head.NONE if sentence else language_head(config))
    source = ModelSource(
        weights, name if base else None, config, tokenizer, head, sentence, name=name, revision=revision
    )
    if head is Head.CLASSIFIER and weights:
        with loading("model", name):
            cross_encoder.take_settings(name, own_revision, config, tokenizer)
    if head is Head.SPEECH:
        own_files = [(name, None)] if base else []
        with loading("model", name):
            source = replace(source, speech=SpeechRecipe.stored_in([*own_files, (base or name, revision)], config))
    if source.takes_images:
        with loading("tokenizer", name):
            source = replace(
                source, keeps_tower=_TRAINED_ON_IMAGES in (read_model_json(name, "tokenizer_config.json") or ())
            )
    return _with_quantisation(source, settings, adapter or {})


def processor_folder(source: ModelSource, settings: Settings) -> str | None:
    """Return the folder or hub name from which to load the model's multimodal processor.

    The search order is --tokenizer_name, the adapter, and then the base model. Return None if none has a processor.
    """
    names = (settings.tokenizer_name, source.adapter, source.weights)
    return next((name for name in names if name and any(find_file(name, file) for file in _PROCESSOR_FILES)), None)


def with_processor(source: ModelSource, settings: Settings) -> ModelSource:
    """Return a copy of `source` with the model's multimodal processor loaded, for a run with images.

    The processor uses `source.tokenizer`.
    """
    if (name := processor_folder(source, settings)) is None or source.tokenizer is None:
        raise UserError(
            "Images need the model's processor, and it has none. Give a folder with a processor as --tokenizer_name."
        )
    options, tokenizer = settings.processor_kwargs or {}, source.tokenizer
    revision, trusted = source.revision if name == source.weights else None, settings.trust_remote_code
    with loading("processor", name):
        fetch_optional_files(name, (*_PROCESSOR_FILES, "chat_template.json"), revision)
        processor = load_processor(name, tokenizer=tokenizer, revision=revision, trust_remote_code=trusted, **options)
    known = vars(processor) | vars(getattr(processor, "image_processor", processor))
    if option := next((option for option in options if option not in known), None):
        raise UserError(f"The processor has no option {option}.{suggestion(option, known)} Correct --processor_kwargs.")
    if processor.chat_template and not settings.chat_template and "image" not in str(tokenizer.chat_template):
        tokenizer.chat_template = processor.chat_template
    if settings.do_train:
        # Mark this in the tokenizer's config, because that is saved with every checkpoint and export.
        tokenizer.init_kwargs[_TRAINED_ON_IMAGES] = True
    return replace(source, processor=processor, keeps_tower=True)


def _with_quantisation(source: ModelSource, settings: Settings, adapter: dict[str, Any]) -> ModelSource:
    """Return `source` with its quantisation settings filled in.

    Weights are quantised while they load if --load_in_4bit is set. If that flag is not given, they are quantised when
    the adapter was trained on a 4-bit base. A `quantization_config` in the model's config says how the files themselves
    are quantised.
    """
    stored = vars(source.config).get("quantization_config")
    method, name = (stored or {}).get("quant_method"), source.weights or settings.config_name
    if is_4bit(stored) or method in _DEQUANTISED:
        del source.config.quantization_config
        stored = stored | {"dequantize": True} if stored and method in _DEQUANTISED else stored
        source = replace(source, stored_quantisation=stored if source.weights else None)
    elif stored and (settings.load_in_4bit or (settings.do_train and not (settings.lora_rank or adapter))):
        raise UserError(
            f"{name} is quantised with {method}, and cannot be trained that way. Give the unquantised model."
        )
    on_loading = settings.load_in_4bit
    if on_loading is None:
        on_loading = bool(source.adapter and find_file(source.adapter, RECORD))
    if settings.loraplus_lr_ratio and not (settings.lora_rank or adapter):
        raise UserError("--loraplus_lr_ratio does nothing without an adapter. Add --lora_rank, or drop it.")
    if not (on_loading or is_4bit(source.stored_quantisation)):
        return source
    if settings.do_train and not (settings.lora_rank or adapter):
        quantised = "a model that is stored in 4 bits" if is_4bit(stored) else FOUR_BITS.name
        refuse_conflicts({FOUR_BITS: quantised, ALL_WEIGHTS: ALL_WEIGHTS.name})
    whole = tuple(settings.lora_modules_to_save or adapter.get("modules_to_save") or ())
    return replace(source, quantisation=Quantisation(on_loading, stored if is_4bit(stored) else None, whole))


def _disable_dropout(config: PreTrainedConfig) -> None:
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            _disable_dropout(value)
        elif is_noise_rate(name, value):
            setattr(config, name, 0.0)


def may_hold_tokenizer(name: str) -> bool:
    """Return False for a local folder without tokenizer files, and True for any other folder or hub name.

    This check is needed because transformers silently builds an empty tokenizer from a folder that has only a config.
    """
    path = Path(name)
    return not path.exists() or any(any(path.glob(pattern)) for pattern in _TOKENIZER_FILES)


def adapt_tokenizer(tokenizer: Any, settings: Settings) -> None:
    """Apply --add_tokens and --chat_template to the tokenizer."""
    if settings.add_tokens:
        tokenizer.add_tokens(settings.add_tokens)
    if settings.chat_template and "{{" in settings.chat_template:
        tokenizer.chat_template = settings.chat_template
    elif settings.chat_template:
        require_file(settings.chat_template, "--chat_template")
        with open_text(settings.chat_template) as text:
            tokenizer.chat_template = text.read()
