"""One device's step, played through for its peak."""

from collections.abc import Iterator

from ds_toolkit.planner.memory_models import Sampling, memory_model_class
from ds_toolkit.planner.memory_models.base import MemoryModel, Setup, Teacher
from ds_toolkit.planner.pinned import pinned_excess
from ds_toolkit.planner.tracing.shapes import Shape, shape_of
from ds_toolkit.planner.tracing.timeline import Moment, Share, Timeline

_PASS_PARTS = ("activations", "loss", "gradients")


def play_step(
    timeline: Timeline, share: Share, setup: Setup, shapes: list[Shape], replica: int, in_flight: int, has_stepped: bool
) -> MemoryModel:
    """Simulate one device's step. `in_flight` micro-batches run forward before the first runs backward."""
    memory = memory_model_class(setup.strategy)(setup, share, replica, has_stepped)
    tally, gathers = memory.tally, setup.strategy.shards_parameters
    memory.defers = setup.coalesces and len(shapes) > 1
    tally.add("buffers", timeline.trace.buffer_bytes)
    if setup.teacher:
        _add_teacher(memory, setup, setup.teacher)
    if setup.sampling:
        _sample(memory, timeline, share, setup.sampling)
    if setup.offloads_activations:
        inputs = [timeline.costs(shapes[0]).crossing_bytes[moment.span] for moment in share.forward]
        memory.host_bytes += in_flight * setup.recomputed_share * (sum(inputs) + pinned_excess(setup, inputs))
    # They come largest first, and by the second backward pass everything that accumulates is there. Of the rest, only
    # those with the largest loss and the largest attention, and the one that ends the step, can matter.
    rest = shapes[in_flight + 1 :]
    notable = [max(rest, key=lambda s: s.items), max(rest, key=lambda s: s.rows * s.square), rest[-1]] if rest else []
    shapes = shapes[: in_flight + 1] + list(dict.fromkeys(notable))
    is_piped = setup.strategy.has_stages and not setup.strategy.is_in_process
    if is_piped:
        # The pipeline engine receives into buffers of its own.
        ends = (block for block in (share.entry, share.exit) if block is not None)
        tally.add("buffers", sum(max(timeline.crossing_bytes(shape, block) for shape in shapes) for block in ends))
    held = [[0.0, 0.0, 0.0] for _ in shapes]

    def play(moments: list[Moment], number: int, offset: int) -> None:
        costs, own = timeline.costs(shapes[number]), held[number]
        for at, moment in enumerate(moments, offset):
            if moment.weight is not None and moment.weight in share.weights:
                if gathers:
                    memory.use(moment.weight, at)
                if moment.event == "gradient":
                    memory.gradient(moment.weight)
            high = costs.high[moment.span]
            if tally.total + sum(high) > tally.peak:
                tally.peak = tally.total + sum(high)
                tally.at_peak = tally.held | {
                    part: tally.held[part] + n for part, n in zip(_PASS_PARTS, high, strict=True)
                }
            for index, size in enumerate(costs.net[moment.span]):
                if size:
                    own[index] += size
                    tally.held[_PASS_PARTS[index]] += size
                    tally.total += size

    def cross(block: int | None, number: int, copies: int) -> None:
        if block is not None:
            size = copies * timeline.crossing_bytes(shapes[number], block)
            held[number][0] += size
            tally.add("activations", size)

    for is_forward, number in _order(len(shapes), in_flight):
        memory.is_last = number == len(shapes) - 1
        if is_forward:
            memory.begin_forward()
            # The pipeline engine copies what it receives, and again for the pass. What it sends is packed into one.
            cross(share.entry, number, 1 + is_piped)
            play(share.forward, number, 0)
            cross(share.exit, number, is_piped)
            continue
        cross(share.exit, number, not is_piped)
        play(share.backward, number, len(share.forward))
        for part, size in zip(_PASS_PARTS, held[number], strict=True):
            tally.add(part, -size)
        memory.end_backward()
    if is_piped and share.exit is None:
        # The last stage still has what it last received, and that tensor's gradient.
        cross(share.entry, -1, 2)
    memory.step()
    return memory


def _add_teacher(memory: MemoryModel, setup: Setup, teacher: Teacher) -> None:
    """Add a teacher's weights. Under ZeRO-3 its pass gathers them, and its head stays whole through the step."""
    strategy, tally = setup.strategy, memory.tally
    if not strategy.shards_parameters:
        tally.add("parameters", teacher.weight_bytes / strategy.stage_count)
        return
    shard = teacher.weight_bytes / setup.replicas
    if strategy.offload_parameters == "none":
        tally.add("parameters", shard)
    else:
        memory.host_bytes += shard
    tally.briefly("parameters", min(teacher.weight_bytes, setup.size("stage3_max_live_parameters") * memory.width))
    tally.add("parameters", teacher.head_bytes)


def _sample(memory: MemoryModel, timeline: Timeline, share: Share, sampling: Sampling) -> None:
    """Play the sampling before a step, and add the models that stay for it. The cache counts as activations."""
    setup, tally = memory.setup, memory.tally
    shards = setup.replicas if setup.strategy.shards_parameters else 1
    start = sampling.keeps_start * memory.count * memory.width / shards
    is_offloaded = setup.strategy.offload_parameters != "none"
    memory.host_bytes += start * is_offloaded
    tally.add("parameters", sampling.judge_bytes + start * (not is_offloaded))
    # Autocast keeps a copy in half precision of each trained weight.
    weights = 2.0 * memory.count * setup.autocasts
    if shards > 1 or (is_offloaded and setup.on_gpus):
        is_whole = setup.samples_whole(sum(memory.elements.values()))
        weights = sum(memory.bytes.values()) if is_whole else 2 * max(memory.bytes.values())
    tally.add("parameters", weights)
    # Without gradients, a block holds about half of what it would keep for them.
    costs = timeline.costs(shape_of([(sampling.prompt_length, 0)] * sampling.prompts, 0, timeline.trace.packs))
    block = sum(costs.net[moment.span][0] for moment in share.forward if moment.block == len(timeline.blocks) // 2)
    tally.briefly(
        "activations", max(sampling.prompt_cache_bytes + block / 2, sampling.cache_bytes + sampling.score_bytes)
    )
    tally.add("parameters", -weights)


def _order(count: int, in_flight: int) -> Iterator[tuple[bool, int]]:
    for number in range(count + in_flight - 1):
        if number < count:
            yield True, number
        if number >= in_flight - 1:
            yield False, number - in_flight + 1
