"""Numbers as people read them."""

from collections.abc import Mapping


def size(byte_count: float) -> str:
    return f"{byte_count / 2**30:.1f} GiB" if byte_count >= 2**30 else f"{byte_count / 2**20:.0f} MiB"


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


def scores(metrics: Mapping[str, float]) -> str:
    named = {name.partition("_")[2]: value for name, value in metrics.items() if "_" in name}
    rows = counted(int(named.pop("rows")), "row")
    return "  ".join(
        [*(f"{name} {value:.{4 if name == 'loss' else 2}f}" for name, value in named.items()), f"({rows})"]
    )
