"""A plan in words and tables."""

from collections import Counter
from typing import Any

from ds_toolkit.report.fp16_advice import fp16_advice, is_worthwhile
from ds_toolkit.utils import words
from ds_toolkit.utils.text import aligned

_SPEED_COLUMNS = [
    "strategy",
    "fits",
    "micro-batch",
    "largest",
    "longest row",
    "recompute",
    "sent/step",
    "tokens/s",
    "time",
]
_BASES = {
    "calibrated": "rates measured here",
    "datasheets": "datasheets and assumed rates (--calibrate measures this machine's)",
}


def describe(plan: dict[str, Any]) -> str:
    hardware, candidates, best = plan["hardware"], plan["candidates"], plan["candidates"][0]
    kinds = Counter(f"{device['name']} ({words.size(device['memory_bytes'])})" for device in hardware["devices"])
    devices = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    lengths = " + ".join(f"{length:,}" for length in plan["longest_row"] if length)
    total, in_4_bits = plan["parameters"], plan["quantised_parameters"]
    positions = plan["position_limit"]
    has_more_room = positions and any(each["longest_row"] > positions for each in candidates)
    lines = [
        f"model       {plan['model']}: {words.parameters(total, plan['active_parameters'])}, {plan['precision']}",
        *[f"base        {words.quantised(total, in_4_bits, plan['unquantised_expert_parameters'])}"] * bool(in_4_bits),
        f"batch       {plan['global_batch_size']} rows a step, of {'up to ' * plan['has_data']}{lengths} tokens",
        *[f"shared      common prefixes save {best['shared_token_share']:.0%} of the tokens under {best['title']}"]
        * bool(best["shared_token_share"]),
        f"hardware    {devices}{' as CPU ranks' * (hardware['device_type'] == 'cpu')} in "
        f"{words.counted(hardware['nodes'], 'node')} with {words.size(hardware['host_bytes'])} of host memory",
        "",
        "Predicted peak of tensors on the fullest device:",
        *aligned([["strategy", *best["parts"], "peak", "allowance", "host", "NVMe"], *map(_memory, candidates)]),
        "",
        f"Predicted speed, from {_BASES[plan['speed_basis']]}:",
        *aligned([row[: len(row) - (not plan["has_data"])] for row in (_SPEED_COLUMNS, *map(_speed, candidates))]),
        *([f"The longest row is by memory alone. The model has {positions:,} positions."] if has_more_room else []),
        *(_least(candidate) for candidate in candidates if not candidate["fits"]),
        *(
            f"{each['title']} has room to keep whole gradients, and exchange them once a step."
            for each in candidates
            if each["coalesce_grad_reduction"] and each["fits"]
        ),
        *(f"{name} is left out: {why}" for name, why in plan["refused"].items()),
        *(f"Assumed: {clause}." for clause in plan["assumptions"]),
        "",
        *_on_fp16(plan),
    ]
    if best["fits"]:
        unset = " and ".join(name for name in ("MODEL", "TRAIN_FILE") if f'"${{{name}:?}}"' in plan["command"])
        lines += [f"Set {unset}, and run:" if unset else "Run:", f"  {plan['command']}"]
    elif plan["would_fit"]:
        lines += ["This does not fit. Each of these would:", *(f"  {remedy}" for remedy in plan["would_fit"])]
    else:
        lines.append("This does not fit, and no single change is enough. Lower --max_length, or take larger devices.")
    return "\n".join(lines)


def _on_fp16(plan: dict[str, Any]) -> list[str]:
    """A paragraph on what --fp16 would gain, or on its risk where the plan has it already."""
    gain, overflow = plan["fp16"], plan["known_fp16_overflow"]
    if gain and is_worthwhile(gain) and not overflow:
        return [f"{fp16_advice(gain)} Its best plan is:", f"  {gain['command']}", ""]
    if gain:
        return [fp16_advice(gain), ""]
    if overflow and plan["precision"] == "fp16":
        return [f"This run may fail, since {overflow}.", ""]
    return []


def _size(byte_count: int) -> str:
    return words.size(byte_count) if byte_count >= 512 else "-"


def _memory(candidate: dict[str, Any]) -> list[str]:
    totals = (candidate[f"{name}_bytes"] for name in ("peak", "allowance", "host", "nvme"))
    return [candidate["title"], *map(_size, (*candidate["parts"].values(), *totals))]


def _speed(candidate: dict[str, Any]) -> list[str]:
    has_room = candidate["needed_bytes"] + candidate["allowance_bytes"] <= candidate["capacity_bytes"]
    return [
        candidate["title"],
        "yes" if candidate["fits"] else "not the host" if has_room else "no",
        str(candidate["per_device_train_batch_size"]),
        str(candidate["largest_batch"]),
        f"{candidate['longest_row']:,}",
        ("yes" if candidate["activation_checkpointing"] else "no")
        + ", tiled" * candidate["tiled_mlp"]
        + ", offloaded" * candidate["activation_offloading"],
        _size(candidate["sent_bytes_per_step"]),
        f"{candidate['tokens_per_second']:,.0f}" if candidate["fits"] else "-",
        words.duration(candidate["seconds_to_finish"]) if candidate["seconds_to_finish"] else "-",
    ]


def _least(candidate: dict[str, Any]) -> str:
    host = f", and {words.size(candidate['host_bytes'])} on the host" * bool(candidate["host_bytes"])
    return f"{candidate['title']} needs at least {words.size(candidate['least_bytes'])} a device{host}."
