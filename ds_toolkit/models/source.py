"""Everything about a model that is known before its weights load: its config and its tokenizer."""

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
from ds_toolkit.models.heads import Head, is_classifier, language_head
from ds_toolkit.models.inspect.noise import is_noise_rate
from ds_toolkit.models.quantisation import RECORD, Quantisation, is_4bit
from ds_toolkit.models.stored import cross_encoder
from ds_toolkit.models.stored.adapter_base import hub_revision, require_same_base
from ds_toolkit.models.stored.files import commit_of, fetch_optional_files, find_file, read_model_json
from ds_toolkit.models.stored.inputs import StoredInputs
from ds_toolkit.models.stored.sentence import SentenceRecipe
from ds_toolkit.utils.files import open_text, require_file

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt", "*.model")
_OPTIONAL_TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "chat_template.jinja"),
    *("special_tokens_map.json", "added_tokens.json"),
)
# Formats whose kernels have no backward pass, as GPT-OSS and DeepSeek-V3 are published in.
_DEQUANTISED = ("mxfp4", "fp8")
_PROCESSOR_FILES, _TRAINED_ON_IMAGES = ("processor_config.json", "preprocessor_config.json"), "ds_toolkit_images"
_OF_THE_FILES = ("dtype", "quantization_config")


@dataclass(frozen=True)
class ModelSource:
    """A model's config and tokenizer, and where its weights are."""

    # Where the weights are; for an adapter, its base model. None asks for random ones.
    weights: str | None
    adapter: str | None
    config: PreTrainedConfig
    # None for a bare config, which then takes tokenised rows only.
    tokenizer: PreTrainedTokenizerBase | None
    # What to build: at first what is stored, and then what the job's task makes of that.
    head: Head
    sentence: SentenceRecipe | None = None
    # Whether a stored classifier's last layer is for other labels.
    replaces_head: bool = False
    # The folder of the checkpoint that the run goes on from, whose classes it keeps.
    resumed: str | None = None
    quantisation: Quantisation | None = None
    # The `quantization_config` with which transformers reads the files. `config` describes the plain model.
    stored_quantisation: dict[str, Any] | None = None
    # Whether the stored config has `output_router_logits`, which is off in `config` while the model trains.
    outputs_router_logits: bool = False
    # In a run with images.
    processor: Any = None
    # Whether it is loaded with its vision tower, also where transformers has a class for its text side alone.
    keeps_tower: bool = False
    # The flag's value that it was opened by. A model that a caller has loaded has none.
    name: str | None = None
    # The commit of weights that are on the hub. For a caller's adapter, its record of its base.
    revision: str | None = None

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
        """Whether the model is an encoder.

        BERT and its like also have a class that generates, which only a config with `is_decoder` is meant for.
        """
        config = self.config
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
        return is_masked and not (getattr(config, "is_decoder", False) or getattr(config, "causal", False))

    @property
    def model_vocabulary(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    @property
    def vocabulary(self) -> int:
        """Rows that the embeddings need, added tokens included."""
        return max(self.model_vocabulary, len(self.tokenizer) if self.tokenizer is not None else 0)

    @property
    def position_limit(self) -> int | None:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Turn the many ways in which transformers fails to find or read something into one message."""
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
        # Every file then comes from one commit, however the hub's model changes meanwhile.
        revision = commit_of(base or name, hub_revision(recorded) or settings.hub_commits.get(name))
        config = AutoConfig.from_pretrained(base or name, revision=revision, **options)
        if with_tokenizer and not settings.config_name:
            fetch_optional_files(base or name, ["generation_config.json"], revision)
    if base:
        require_same_base(name, base, recorded)
    with loading("model", name):
        own = AutoConfig.from_pretrained(name, **options) if base and find_file(name, "config.json") else config
        if is_classifier(own):
            # An adapter's own config has the labels of its head. Only the base's says how its files are stored.
            vars(own).update({key: value for key, value in vars(config).items() if key in _OF_THE_FILES})
            config = own
        own_revision = None if base else revision
        has_no_recipe = settings.config_name or is_classifier(config)
        sentence = None if has_no_recipe else SentenceRecipe.stored_in(name, own_revision)
    if settings.disable_dropout:
        _disable_dropout(config)

    tokenizer = None
    candidates = [settings.tokenizer_name] if settings.tokenizer_name else filter(None, (name, base))
    for candidate in filter(may_hold_tokenizer, candidates if with_tokenizer else []):
        at = revision if candidate == (base or name) else None
        with loading("tokenizer", candidate):
            fetch_optional_files(candidate, _OPTIONAL_TOKENIZER_FILES, at)
            tokenizer = AutoTokenizer.from_pretrained(candidate, revision=at, **options)
        adapt_tokenizer(tokenizer, settings)
        break
    if with_tokenizer and tokenizer is None and (settings.tokenizer_name or settings.add_tokens):
        raise UserError(f"{settings.tokenizer_name or name} holds no tokenizer. Name one with --tokenizer_name.")
    weights = None if settings.config_name else base or name
    # An adapter records where its base is, and must find it from any working directory.
    weights = str(Path(weights).resolve()) if weights and Path(weights).exists() else weights
    head = Head.CLASSIFIER if is_classifier(config) else Head.NONE if sentence else language_head(config)
    source = ModelSource(
        weights, name if base else None, config, tokenizer, head, sentence, name=name, revision=revision
    )
    if head is Head.CLASSIFIER and weights:
        with loading("model", name):
            cross_encoder.take_settings(name, own_revision, config, tokenizer)
    if source.takes_images:
        with loading("tokenizer", name):
            source = replace(
                source, keeps_tower=_TRAINED_ON_IMAGES in (read_model_json(name, "tokenizer_config.json") or ())
            )
    return _with_quantisation(source, settings, adapter or {})


def processor_folder(source: ModelSource, settings: Settings) -> str | None:
    names = (settings.tokenizer_name, source.adapter, source.weights)
    return next((each for each in names if each and any(find_file(each, file) for file in _PROCESSOR_FILES)), None)


def with_processor(source: ModelSource, settings: Settings) -> ModelSource:
    """The model with its processor, around its own tokenizer, for a run with images."""
    if (name := processor_folder(source, settings)) is None or source.tokenizer is None:
        raise UserError("Images need the model's processor, and it has none. Name one's folder with --tokenizer_name.")
    options, tokenizer = settings.processor_kwargs or {}, source.tokenizer
    revision, trusted = source.revision if name == source.weights else None, settings.trust_remote_code
    with loading("processor", name):
        fetch_optional_files(name, (*_PROCESSOR_FILES, "chat_template.json"), revision)
        processor = load_processor(name, tokenizer=tokenizer, revision=revision, trust_remote_code=trusted, **options)
    known = vars(processor) | vars(getattr(processor, "image_processor", processor))
    for option in options.keys() - known.keys():
        raise UserError(f"The processor has no option {option}.{suggestion(option, known)} Correct --processor_kwargs.")
    if processor.chat_template and not settings.chat_template and "image" not in str(tokenizer.chat_template):
        tokenizer.chat_template = processor.chat_template
    if settings.do_train:
        # The tokenizer's config goes wherever the model does.
        tokenizer.init_kwargs[_TRAINED_ON_IMAGES] = True
    return replace(source, processor=processor, keeps_tower=True)


def _with_quantisation(source: ModelSource, settings: Settings, adapter: dict[str, Any]) -> ModelSource:
    """Settle what is held in 4 bits, from the flag, from how an adapter was trained, and from the model's files."""
    stored = vars(source.config).get("quantization_config")
    method, name = (stored or {}).get("quant_method"), source.weights or settings.config_name
    if is_4bit(stored) or method in _DEQUANTISED:
        del source.config.quantization_config
        stored = stored | {"dequantize": True} if stored and method in _DEQUANTISED else stored
        source = replace(source, stored_quantisation=stored if source.weights else None)
    elif stored and (settings.load_in_4bit or (settings.do_train and not (settings.lora_rank or adapter))):
        raise UserError(f"{name} is quantised with {method}, and cannot be trained so. Give the unquantised model.")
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
    """Whether a hub name or a folder may have a tokenizer.

    From a folder with a config alone, transformers builds an empty tokenizer and says nothing.
    """
    path = Path(name)
    return not path.exists() or any(any(path.glob(pattern)) for pattern in _TOKENIZER_FILES)


def adapt_tokenizer(tokenizer: Any, settings: Settings) -> None:
    if settings.add_tokens:
        tokenizer.add_tokens(settings.add_tokens)
    if settings.chat_template and "{{" in settings.chat_template:
        tokenizer.chat_template = settings.chat_template
    elif settings.chat_template:
        require_file(settings.chat_template, "--chat_template")
        with open_text(settings.chat_template) as text:
            tokenizer.chat_template = text.read()
