"""Expert parallelism through DeepSpeed's AutoEP, which replaces each mixture-of-experts layer with its own layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ds_toolkit.checks.comparison import FP32_TOLERANCE, Comparison, Probe
from ds_toolkit.compat.deepspeed.autoep import is_autoep_layer
from ds_toolkit.compat.deepspeed.zero3 import gathered
from ds_toolkit.config.exclusions import DENSE, EXPERTS, refuse_conflicts
from ds_toolkit.errors import UserError
from ds_toolkit.models.experts import expert_count, fused_experts

# The model types that AutoEP has a preset for. They are spelt out so that a plan need not import DeepSpeed.
FAMILIES = ("deepseek_v2", "deepseek_v3", "minimax_m3_vl_text", "mixtral", "qwen2_moe", "qwen3_5_moe_text", "qwen3_moe")
_REMEDY = "Use --expert_parallel 1: ZeRO-3 shards the experts too."
_PROBED_TOKENS = 64
# The share of tokens whose outputs must agree: in fp32, and in lower precision, where rounding reroutes more tokens.
_SHARE_IN_FP32, _SHARE_IN_NOISE = 0.95, 0.75


def require_divisible_experts(model: Any, size: int) -> None:
    """Raise a `UserError` unless DeepSpeed's AutoEP can divide the model's experts among `size` ranks.

    A model whose results AutoEP would change is refused too. `model` may be on the meta device.
    """
    config, count = model.config, expert_count(model)
    if not count:
        refuse_conflicts({EXPERTS: EXPERTS.name, DENSE: f"a {config.model_type} model"})
    if config.model_type not in FAMILIES:
        raise UserError(
            f"DeepSpeed's AutoEP has no preset for {type(model).__name__}, only for {', '.join(FAMILIES)}. {_REMEDY}"
        )
    if count % size:
        raise UserError(f"The model has {count} experts in a layer. Give an --expert_parallel that divides that.")
    if (activation := getattr(config, "hidden_act", "silu")) != "silu" and config.model_type != "minimax_m3_vl_text":
        raise UserError(f"AutoEP's preset has experts with silu, and this model's have {activation}. {_REMEDY}")
    if getattr(config, "router_jitter_noise", 0):
        raise UserError(f"AutoEP's routers have no jitter, and this model's do. Add --disable_dropout. Or: {_REMEDY}")


def autoep_config(model: Any, size: int, device: torch.device, precision: str) -> dict[str, Any]:
    require_divisible_experts(model, size)
    # On a GPU, `grouped_mm` supports only bf16, which also rules out GPUs older than Ampere.
    return {"enabled": True, "autoep_size": size, "use_grouped_mm": device.type == "cpu" or precision == "bf16"}


class ExpertShards:
    """Remembers a model's mixture-of-experts layers, which DeepSpeed's AutoEP will replace with sharded layers.

    Create this object before the DeepSpeed engine. Afterwards, `verify` checks that the new layers compute the same
    output, and `original_name` maps their tensors' names back to the original names.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        paths = [path.rpartition(".")[0] for path in fused_experts(model)]
        self._names = {path: list(model.get_submodule(path).state_dict()) for path in paths}
        generator, width = torch.Generator().manual_seed(0), model.config.hidden_size
        self._probe = torch.randn(1, _PROBED_TOKENS, width, generator=generator)
        self._expected = self._run_first_layer()

    @torch.no_grad()
    def _run_first_layer(self) -> Tensor:
        layer = self.model.get_submodule(next(iter(self._names)))
        with gathered(layer.parameters()):
            weight = next(layer.experts.parameters())
            output = layer(self._probe.to(weight.device, weight.dtype, copy=True))
        states: Tensor = output[0] if isinstance(output, tuple) else output
        return states.flatten(0, -2).float().cpu()

    def verify(self, comparison: Comparison) -> None:
        """Raise a `UserError` unless AutoEP has replaced all expert layers, and the first one's output is unchanged.

        All ranks call this together.
        """
        if not all(is_autoep_layer(self.model.get_submodule(path)) for path in self._names):
            raise UserError(f"DeepSpeed's AutoEP does not find this model's experts. {_REMEDY}")
        # The original layer no longer exists, so the rounding noise is measured on AutoEP's layer.
        original, replaced = Probe(lambda: self._expected), Probe(self._run_first_layer)
        if not comparison.agree(original, replaced, _are_most_close, _SHARE_IN_NOISE):
            raise UserError(f"AutoEP's layer computes something else than this model's own. {_REMEDY}")

    def original_name(self, name: str) -> str:
        """Map the `name` of an AutoEP tensor to the name of the original model's tensor that it comes from."""
        path = next((path for path in self._names if name.startswith(f"{path}.")), None)
        if path is None:
            return name
        first, *rest = name.removeprefix(f"{path}.").split(".")
        if first == "experts":
            return f"{path}.experts.{'down_proj' if rest == ['w2'] else 'gate_up_proj'}"
        if first in ("router", "gate"):
            candidates = [f"gate.{rest[-1]}", rest[-1]]
        else:
            candidates = [".".join([key, *rest]) for key in (first, first.replace("experts", "expert"))]
        return f"{path}.{next(key for key in candidates if key in self._names[path])}"


def _are_most_close(original: Tensor, replaced: Tensor) -> bool:
    errors = (replaced - original).norm(dim=-1) / original.norm(dim=-1)
    return bool(errors.quantile(_SHARE_IN_FP32) <= FP32_TOLERANCE)


def expert_group(model: nn.Module, size: int) -> tuple[set[nn.Parameter], dict[str, Any]]:
    """Return the experts' parameters, and the options for their parameter group in the optimizer.

    The options tell ZeRO that the group holds experts that are divided among `size` ranks.
    """
    divided = {weight for path in fused_experts(model) for weight in model.get_submodule(path).parameters()}
    return divided, {"moe": True, "name": f"ep_size_{size}"}
