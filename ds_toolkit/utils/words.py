"""Numbers as people read them."""

from collections.abc import Mapping


def size(byte_count: float) -> str:
    if byte_count >= 2**40:
        return f"{byte_count / 2**40:.1f} TiB"
    if byte_count >= 2**30:
        return f"{byte_count / 2**30:.1f} GiB"
    if byte_count >= 2**20:
        return f"{byte_count / 2**20:.{int(byte_count < 10 * 2**20)}f} MiB"
    return f"{byte_count / 2**10:.0f} KiB"


def short_time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 2e-3 else f"{seconds * 1e6:.0f} us"


def rate(flops: float) -> str:
    return f"{flops / 1e12:,.1f} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:.0f} GFLOP/s"


def link(measured: Mapping[str, float]) -> str:
    return f"{size(measured['bytes_per_second'])}/s, {short_time(measured['latency_seconds'])} latency"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}h {minutes % 60:02}m" if minutes >= 60 else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
    )


def amount(count: int) -> str:
    for unit, factor in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f}{unit}"
    return str(count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def digits(score: str) -> int:
    """The decimal places to show of a score. Those of generated text run to 100, and the others to 1."""
    if score.endswith(("rows_with_loss", "rows_with_answer")):
        return 0
    return 2 if score.endswith(("rouge1", "rouge2", "rougeL", "bleu", "exact_match")) else 4


def scores(metrics: Mapping[str, float]) -> str:
    """One line of scores, and one more for each source that was scored apart. Each group ends with its `rows`."""
    lines, group = [], dict[str, float]()
    for key, value in metrics.items():
        if not (name := key.partition("_")[2]).endswith("rows"):
            group |= {name: value} if name else {}
            continue
        label = name.removesuffix("rows")
        figures = [f"{each.removeprefix(label)} {score:.{digits(each)}f}" for each, score in group.items()]
        lines.append("  ".join([*[f"  {label[:-1]}:"] * bool(label), *figures, f"({counted(int(value), 'row')})"]))
        group = {}
    return "\n".join(lines)


def parameters(total: int, active: int) -> str:
    return f"{amount(total)} parameters" + f" ({amount(active)} active for a token)" * (active < total)


def quantised(total: int, in_4_bits: int, plain_experts: int) -> str:
    experts = f"; the experts, {plain_experts / total:.0%}, are not"
    return f"{in_4_bits / total:.0%} of the parameters are in 4 bits" + experts * bool(plain_experts)
