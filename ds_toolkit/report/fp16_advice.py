"""Write the sentences that tell a user whose GPUs lack bf16 whether --fp16 would help.

`ds-toolkit plan`, `ds-toolkit doctor` and the overview at the start of a run print these sentences.
"""

from typing import TypedDict

# A smaller gain is not worth a change of precision.
_WORTHWHILE = 1.1


class Fp16Gain(TypedDict):
    """Whether a job is predicted to fit in memory with --fp16, and how much faster it would be than in fp32."""

    fits: bool
    # None unless the job fits in both precisions.
    speedup: float | None
    tokens_per_second: float | None
    known_overflow: str | None


def is_worthwhile(gain: Fp16Gain) -> bool:
    """Return whether --fp16 makes a job fit in memory that does not fit in fp32, or makes the job notably faster."""
    return gain["fits"] and (gain["speedup"] is None or gain["speedup"] >= _WORTHWHILE)


def fp16_advice(gain: Fp16Gain) -> str:
    speedup, opening = gain["speedup"], "These GPUs have no bf16."
    if not gain["fits"]:
        return f"{opening} With --fp16 the job is predicted not to fit."
    if not is_worthwhile(gain):
        return f"{opening} --fp16 is predicted to gain little or nothing here ({speedup:.1f}x the speed of fp32)."
    if speedup is None:
        effect = "the job is predicted to fit"
    else:
        effect = f"training is predicted to be {speedup:.1f}x as fast as in fp32"
    caveat = f", but {gain['known_overflow']}" if gain["known_overflow"] else ""
    return f"{opening} With --fp16 {effect}{caveat}."


def matmul_advice(speedup: float) -> str:
    """Return the advice on --fp16 that `ds-toolkit doctor` gives when it has no training job to predict.

    `speedup` is the measured speed of matrix products in fp16, divided by their speed in fp32.
    """
    measured = f"These GPUs have no bf16. They multiply matrices {speedup:.1f}x as fast in fp16 as in fp32"
    if speedup < _WORTHWHILE:
        return f"{measured}, so --fp16 would gain little speed."
    return f"{measured}. Give `doctor` or `plan` a job's flags for the predicted gain of --fp16."
