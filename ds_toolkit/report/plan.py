"""Format the result of `ds-toolkit plan` as text and tables."""

from collections import Counter
from typing import Any

from ds_toolkit.report.fp16_advice import fp16_advice, is_worthwhile
from ds_toolkit.train.saving.background import MEMORY_SHARE
from ds_toolkit.utils import words
from ds_toolkit.utils.text import aligned

_SPEED_COLUMNS = ["strategy", "micro-batch", "room for", "longest row", "recompute", "sent/step", "tokens/s", "time"]
# The options for long rows, each with the word that the "recompute" column shows for it.
_LONG_ROW_WORDS = {"tiled_mlp": "tiled", "activation_offloading": "offloaded"}
_BASES = {
    "calibrated": "rates measured on this machine",
    "datasheets": "datasheets and assumed rates (--calibrate measures this machine)",
}


def describe(plan: dict[str, Any]) -> str:
    candidates = plan["candidates"]
    paragraphs = [
        _job(plan),
        [
            "Predicted peak of tensors on the device that needs the most memory:",
            *aligned(
                [["strategy", *candidates[0]["parts"], "peak", "allowance", "host", "NVMe"], *map(_memory, candidates)]
            ),
        ],
        _fitting(plan),
        _not_fitting(plan),
        [
            *(f"{name} is left out: {reason}" for name, reason in plan["refused"].items()),
            *(f"Assumed: {clause}." for clause in plan["assumptions"]),
        ],
        _on_fp16(plan),
        _much_faster(plan),
        _conclusion(plan),
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _job(plan: dict[str, Any]) -> list[str]:
    hardware, best = plan["hardware"], plan["candidates"][0]
    total, in_4_bits = plan["parameters"], plan["quantised_parameters"]
    lines = [f"model       {plan['model']}: {words.parameters(total, plan['active_parameters'])}, {plan['precision']}"]
    if in_4_bits:
        lines.append(f"base        {words.quantised(total, in_4_bits, plan['unquantised_expert_parameters'])}")
    lengths = " + ".join(f"{length:,}" for length in plan["longest_row"] if length)
    if plan["has_data"]:
        lengths = f"up to {lengths}"
    lines.append(f"batch       {plan['global_batch_size']} rows a step, of {lengths} tokens")
    if best["fits"]:
        lines.append(f"budget      at most {best['micro_batch_tokens']:,} tokens a micro-batch under {best['title']}")
    if best["fits"] and best["torch_compile"]:
        lines.append(f"kernels     compiled blocks under {best['title']}")
    if share := best["shared_token_share"]:
        lines.append(f"shared      common prefixes save {share:.0%} of the tokens under {best['title']}")
    kinds = Counter(f"{device['name']} ({words.size(device['memory_bytes'])})" for device in hardware["devices"])
    devices = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if hardware["device_type"] == "cpu":
        devices += " as CPU ranks"
    nodes = words.counted(hardware["nodes"], "node")
    return [*lines, f"hardware    {devices} in {nodes} with {_host_memory(hardware)}"]


def _host_memory(hardware: dict[str, Any]) -> str:
    text = f"{words.size(hardware['host_bytes'])} of host memory"
    return f"{text} (a guess; give --host_memory)" if hardware["is_host_guessed"] else text


def _fitting(plan: dict[str, Any]) -> list[str]:
    """Return the lines of a table of the strategies that fit in memory, followed by notes on the table's columns."""
    fitting = [candidate for candidate in plan["candidates"] if candidate["fits"]]
    if not fitting:
        return []
    table = [row if plan["train_tokens"] else row[:-1] for row in (_SPEED_COLUMNS, *map(_speed, fitting))]
    if plan["price_per_gpu_hour"] is not None:
        costs = ["cost", *(f"{candidate['cost']:,.2f}" for candidate in fitting)]
        table = [[*row, cost] for row, cost in zip(table, costs, strict=True)]
    lines = [
        f"These fit. Predicted speed, from {_BASES[plan['speed_basis']]}:",
        *aligned(table),
        '"micro-batch" is the largest one in this job, "room for" is the largest micro-batch that would fit, and',
        '"longest row" is the longest row that would fit alone. All three count tokens.',
    ]
    if plan["train_tokens"]:
        tokens = words.amount(round(plan["train_tokens"]))
        lines.append(f'"time" is for the steps on {tokens} tokens, without start-up, evaluation or saving.')
    if plan["price_per_gpu_hour"] is not None:
        lines.append(
            f'"cost" is that time on the devices that a strategy uses, at {plan["price_per_gpu_hour"]:g} an hour each.'
        )
    if any(candidate["micro_batch_tokens"] < plan["longest_row_tokens"] for candidate in fitting):
        lines.append("A row that exceeds the token budget gets a micro-batch to itself. The peaks include such rows.")
    if (limit := plan["position_limit"]) and any(candidate["longest_row"] > limit for candidate in fitting):
        lines.append(f'"longest row" considers only memory. The model has {limit:,} positions.')
    if size := fitting[0]["save_copy_bytes"]:
        has_room = size <= MEMORY_SHARE * (plan["hardware"]["host_bytes"] - fitting[0]["host_needed_bytes"])
        lines.append(
            f"Saving in the background takes {words.size(size)} more host memory on each node"
            + ("." if has_room else ". There is no room for that, so training will wait for each save.")
        )
    return lines + [
        f"{candidate['title']} has room to keep whole gradients, and exchange them once per step."
        for candidate in fitting
        if candidate["coalesce_grad_reduction"]
    ]


def _not_fitting(plan: dict[str, Any]) -> list[str]:
    lines = [
        f"  {candidate['title']} {_shortage(candidate, plan['hardware'])}."
        for candidate in plan["candidates"]
        if not candidate["fits"]
    ]
    return ["These do not fit:", *lines] if lines else []


def _shortage(candidate: dict[str, Any], hardware: dict[str, Any]) -> str:
    """For a strategy that does not fit, say how much device or host memory it needs, and how much is available."""
    needed, capacity = candidate["needed_bytes"] + candidate["allowance_bytes"], candidate["capacity_bytes"]
    on_host = f"{words.size(candidate['host_needed_bytes'])} on a node that has {_host_memory(hardware)}"
    if needed <= capacity:
        return f"needs {on_host}"
    text = f"needs {words.size(needed)} on a device that has {words.size(capacity)}"
    if candidate["host_bytes"] > hardware["host_bytes"]:
        text += f", and {on_host}"
    least = words.size(candidate["least_bytes"])
    if candidate["least_bytes"] < needed and least != words.size(needed):
        text += f". With --activation_checkpointing and one row per micro-batch, a device would need {least}"
    return text


def _much_faster(plan: dict[str, Any]) -> list[str]:
    if not plan["much_faster"]:
        return []
    best = plan["candidates"][0]["title"]
    return [
        f"The best plan, {best}, is slowed by offloading. Each of these is predicted to be much faster:",
        *(f"  {remedy['speedup']:.0f}x as fast: {remedy['change']}" for remedy in plan["much_faster"]),
    ]


def _conclusion(plan: dict[str, Any]) -> list[str]:
    if plan["candidates"][0]["fits"]:
        unset = " and ".join(name for name in ("MODEL", "TRAIN_FILE") if f'"${{{name}:?}}"' in plan["command"])
        return [f"Set {unset}, and run:" if unset else "Run:", f"  {plan['command']}"]
    if plan["would_fit"]:
        return [
            "This does not fit. Each of these changes would make it fit:",
            *(f"  {remedy}" for remedy in plan["would_fit"]),
        ]
    return ["This does not fit, and no single change is enough. Lower --max_length, or take larger devices."]


def _on_fp16(plan: dict[str, Any]) -> list[str]:
    """Return a paragraph on what --fp16 would gain, or on the risk of overflow if the job already uses fp16."""
    gain, overflow = plan["fp16"], plan["known_fp16_overflow"]
    if gain and is_worthwhile(gain) and not overflow:
        return [f"{fp16_advice(gain)} The best plan with --fp16 is:", f"  {gain['command']}"]
    if gain:
        return [fp16_advice(gain)]
    if overflow and plan["precision"] == "fp16":
        return [f"This run may fail, since {overflow}."]
    return []


def _size(byte_count: int) -> str:
    return words.size(byte_count) if byte_count >= 512 else "-"


def _memory(candidate: dict[str, Any]) -> list[str]:
    totals = (candidate[f"{name}_bytes"] for name in ("peak", "allowance", "host", "nvme"))
    return [candidate["title"], *map(_size, (*candidate["parts"].values(), *totals))]


def _checkpointing(candidate: dict[str, Any]) -> str:
    every = candidate["checkpointed_every_n_layers"]
    if every == 1:
        return "yes"
    levels = ["selective"] if candidate["selective_checkpointing"] else []
    return ", ".join([*levels, f"1 block in {every}"] if every else levels) or "no"


def _speed(candidate: dict[str, Any]) -> list[str]:
    long_row_words = [word for option, word in _LONG_ROW_WORDS.items() if candidate[option]]
    return [
        candidate["title"],
        *(f"{candidate[name]:,}" for name in ("used_micro_batch_tokens", "largest_micro_batch_tokens", "longest_row")),
        ", ".join([_checkpointing(candidate), *long_row_words]),
        _size(candidate["sent_bytes_per_step"]),
        f"{candidate['tokens_per_second']:,.0f}",
        words.duration(candidate["seconds_to_finish"]) if candidate["seconds_to_finish"] else "-",
    ]
