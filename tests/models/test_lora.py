import pytest

from ds_toolkit.config.groups import ModelSettings
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.load.lora import add_lora, note_coverage
from ds_toolkit.utils import notices
from tests.support import tiny


def test_a_target_that_no_layer_has_is_named():
    settings = ModelSettings(lora_rank=2, lora_target_modules=["q_proj", "v_prj"])
    with notices.held() as said:
        note_coverage(add_lora(tiny.model("llama"), settings, Head.CAUSAL_LM, in_fp32=True), settings)
    assert said == ["No layer is called v_prj, so LoRA is on the other --lora_target_modules only."]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_could_not_be_merged_is_refused_before_training():
    settings = ModelSettings(lora_rank=2, lora_target_modules=["lm_head"])
    with pytest.raises(UserError, match="could never be merged"):
        add_lora(tiny.model("bart"), settings, Head.SEQ2SEQ_LM, in_fp32=True)


def adapted(kind, **values):
    """The names of the trained parameters, and the notices."""
    settings = ModelSettings(lora_rank=2, **values)
    with notices.held() as said:
        note_coverage(model := add_lora(tiny.model(kind), settings, Head.CAUSAL_LM, in_fp32=True), settings)
    return [name for name, each in model.named_parameters() if each.requires_grad], " ".join(said)


@pytest.mark.parametrize(
    ("kind", "values", "has_experts"),
    [
        ("mixtral", {}, True),
        ("qwen3_moe", {"lora_target_modules": ["gate_proj", "up_proj", "down_proj"]}, True),
        ("llama4_text", {"lora_target_parameters": ["experts.down_proj"]}, True),
        ("mixtral", {"lora_dropout": 0.1}, False),
        ("deepseek_v3", {"use_dora": True}, False),
        ("mixtral", {"lora_target_modules": ["q_proj"]}, False),
        ("gpt_oss", {}, False),
        ("llama4_text", {}, False),
    ],
)
def test_experts_are_adapted_or_said_not_to_be(kind, values, has_experts):
    names, said = adapted(kind, **values)
    assert any(".experts." in name for name in names) == has_experts
    assert said == "" if has_experts else "--lora_target_parameters experts.down_proj experts.gate_up_proj" in said
    assert not any(".router." in name for name in names)


def test_the_default_spares_what_a_mamba_layer_does_not_call():
    names, _ = adapted("mamba")
    assert {name.split(".")[-4] for name in names} == {"in_proj", "x_proj"}


@pytest.mark.parametrize(
    ("kind", "values", "phrase"),
    [
        ("llama", {"lora_modules_to_save": ["lm_haed"]}, "No layer is called lm_haed"),
        ("bart", {"lora_modules_to_save": ["shared"]}, "could never be merged"),
        ("mixtral", {"lora_target_modules": ["w2"], "lora_dropout": 0.1}, "name experts"),
    ],
)
def test_refusals(kind, values, phrase):
    with pytest.raises(UserError, match=phrase):
        adapted(kind, **values)
