"""Format sizes, times, counts and scores for messages and reports."""

from collections.abc import Iterable, Mapping, Sequence


def size(byte_count: float) -> str:
    for unit, factor in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20)):
        if byte_count >= factor:
            decimals = 0 if unit == "MiB" and byte_count >= 10 * factor else 1
            return f"{byte_count / factor:.{decimals}f} {unit}"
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
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def amount(count: int) -> str:
    for unit, factor in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f}{unit}"
    return str(count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def digits(score: str) -> int:
    """Return how many decimal places to show for the metric with this name.

    Text metrics such as ROUGE get fewer places, because they range up to 100 while other scores range up to 1.
    """
    if score.endswith(("rows_with_loss", "rows_with_answer")):
        return 0
    return 2 if score.endswith(("rouge1", "rouge2", "rougeL", "bleu", "exact_match")) else 4


def scores(metrics: Mapping[str, float]) -> str:
    """Format evaluation metrics as text: one line for all rows, and one line for each separately scored data source.

    The order of `metrics` matters, because each key that ends in "rows" ends a line. For example, {"eval_loss": 0.5,
    "eval_rows": 8} gives "loss 0.5000  (8 rows)".
    """
    lines, group = [], dict[str, float]()
    for key, value in metrics.items():
        name = key.partition("_")[2]
        if name.endswith("rows"):
            prefix = name.removesuffix("rows")
            heading = [f"  {prefix[:-1]}:"] if prefix else []
            figures = [f"{metric.removeprefix(prefix)} {score:.{digits(metric)}f}" for metric, score in group.items()]
            lines.append("  ".join([*heading, *figures, f"({counted(int(value), 'row')})"]))
            group = {}
        elif name:
            group[name] = value
    return "\n".join(lines)


def confusions(cases: Iterable[Sequence[object]]) -> str:
    """Describe mix-ups of labels. Each case is the right label, the predicted label and a count."""
    return ", ".join(f"{expected} taken for {found} ({count})" for expected, found, count in cases)


def parameters(total: int, active: int) -> str:
    return f"{amount(total)} parameters" + (f" ({amount(active)} active for a token)" if active < total else "")


def quantised(total: int, in_4_bits: int, plain_experts: int) -> str:
    experts = f"; the experts, {plain_experts / total:.0%}, are not" if plain_experts else ""
    return f"{in_4_bits / total:.0%} of the parameters are in 4 bits{experts}"
