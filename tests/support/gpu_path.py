"""What tests read in a scheduler that runs SGLang's GPU path. Each takes the probe first."""

import itertools

import torch

from specdial.control.plan import NO_TRIAL
from specdial.runtime.graphs import backend_memory, footprint, memory
from specdial.wrapping import swapped, wrap
from support import HAS_V1, attachment
from support.upstream import imported

reserving = imported("specdial.releases.common.reserve")


def _buffer_bytes(probe):
    attached = probe.attached
    return reserving.measure(attached.driver.depths), attached.budget.cost.memory.buffers


def _buffer_bytes_without_wrappers(probe):
    """FlashInfer's wrappers are so large that they would hide any error in the other terms."""
    attached, sizes = probe.attached, footprint._storages

    def storages(*args):
        return {at: size for at, size in sizes(*args).items() if size != backend_memory.WRAPPER}

    with swapped(footprint, _storages=storages):
        measured = reserving.measure(attached.driver.depths)
    with swapped(backend_memory, WRAPPER=0):
        return measured, memory.estimate(
            attached.budget.plan, attached.budget.capture.setup
        ).buffers


def _shared_bytes(probe):
    """How much of the shared tables the backends' views reach, and how much was reserved."""
    if HAS_V1:
        return 0, 0
    attached, depths = probe.attached, probe.attached.driver.depths
    reached = {each.data_ptr(): 0 for each in attached.wiring.tables.memory.values()}
    owners = [*map(vars, depths.stock_owners), *(new for v in depths.built for _, new in v.changes)]
    backends = [each for owner in owners for name, each in owner.items() if "attn_backend" in name]
    for view in footprint.tensors(backends):
        if (address := view.untyped_storage().data_ptr()) in reached:
            end = view.storage_offset() * view.itemsize + view.nbytes
            reached[address] = max(reached[address], end)
    setup = attached.budget.capture.setup
    planned = memory.shared_tables(attached.budget.plan, setup, setup.target.context)
    return sum(reached.values()), sum(planned.values())


def assert_reserve_fits(server):
    """Before the first request, since an eager step leaves its own tensors in a backend."""
    used, planned = server.probe("call", _shared_bytes)
    for count in (_buffer_bytes_without_wrappers, _buffer_bytes):
        measured, reserved = server.probe("call", count)
        assert 0 < measured <= reserved and used <= planned, (measured, reserved, used, planned)
        assert reserved + planned <= 1.25 * (measured + used), (measured, reserved, used, planned)
    assert f"MiB, of {reserved / 2**20:.2f} MiB reserved" in server.log


def reserve(probe):
    cost = probe.attached.budget.cost
    return cost.memory.total, cost.kv_tokens


def page_tables(probe):
    """By depth, the address of the table that the target's graphs read."""
    attached, found = probe.attached, {}
    for depth in attached.budget.plan.widths:
        with attached.driver.depths.at(depth):
            backend = attached.driver.depths.target.attn_backend
        buffers = backend.target_verify_metadata if depth else backend.decode_cuda_graph_metadata
        found[depth] = buffers["page_table"].data_ptr()
    return found


def watch_draft_passes(probe):
    """Notes the mode of each pass that the draft makes outside a graph."""

    def forward(stock, batch, *args, **kwargs):
        if not probe.attached.loop.step.prefill:
            probe.eager_modes.add(batch.forward_mode.name)
        return stock(batch, *args, **kwargs)

    probe.eager_modes = set()
    wrap(probe.attached.driver.draft.runner, "forward", forward)


def eager_draft_modes(probe):
    return probe.eager_modes


def watch_off_steps(probe):
    """Notes the widths of eager page tables, and the sizes of one-node verifies' masks."""
    probe.sizes = {"table": set(), "mask": set()}
    backend = attachment.of_target(probe.attached, 0, "attn_backend")
    backend = getattr(backend, "decode_backend", backend)

    def plan(stock, batch):
        stock(batch)
        probe.sizes["table"].add(backend.forward_metadata.page_table.shape[1])

    def one_node(stock, batch):
        verify = stock(batch)
        probe.sizes["mask"].add(verify.custom_mask.numel())
        return verify

    wrap(backend, "init_forward_metadata", plan)
    wrap(probe.scheduler.draft_worker, "_build_trivial_verify_input", one_node)


def off_step_sizes(probe):
    return probe.sizes


def tuning_requests(probe):
    """The requests of the pass that FlashInfer's tuner would make."""
    target = probe.scheduler.tp_worker.model_runner
    if not HAS_V1:
        return target.eager_runner._autotune_buffers()[1]
    batches = []
    with (
        swapped(target.attn_backend, init_forward_metadata=lambda batch: None),
        swapped(target.model, forward=lambda _, __, batch, **k: batches.append(batch)),
    ):
        target._dummy_run(batch_size=target.req_to_token_pool.size)
    return batches[0].batch_size


def draft_widths(probe):
    """By depth, the width that the draft runner's own attention backend was built for."""
    attached, widths = probe.attached, {}
    for depth in attached.budget.plan.widths.keys() - {0}:
        with attached.driver.depths.at(depth):
            widths[depth] = attached.driver.draft.runner.attn_backend.speculative_num_draft_tokens
    return widths


def graphs_left_by_recapture(probe):
    """How many graphs the other depths held before a new capture, and still hold."""
    depths = probe.attached.driver.depths
    runners = [runner for variant in depths.built for runner in variant.values("graph_runner")]

    def held():
        return sum(len(runner.backend._graphs) for runner in runners)

    before = held()
    depths.target.init_decode_cuda_graph()
    return before, held()


def post_verify_graphs_by_depth(probe):
    """They need CUDA, so a marker stands for them while the depths are built again."""
    worker, depths = probe.scheduler.draft_worker, probe.attached.driver.depths
    found = {}
    with swapped(worker, _post_verify_graphs="graphs"):
        depths.target.init_decode_cuda_graph()
        for depth in depths.widths:
            with depths.at(depth):
                found[depth] = worker._post_verify_graphs
    return found


def plan_depths_in_turn(probe, depths, steps=3):
    """What `auto` would choose depends on the clock, so its next plans name these depths."""
    turns, learner = itertools.cycle(depths), probe.attached.switch.learner
    learner.rest = steps
    learner.planner.by_stretch = False  # or its modes for stretches would replace these depths

    def share(stock, plan):
        table = [next(turns)] * len(plan.modes)
        return stock(plan._replace(modes=table, trial_mode=NO_TRIAL, rest=steps))

    wrap(learner, "share", share)
    probe.attached.switch.plan_again()  # The plan in force may name a mode of lookup's.


def claim_an_h100():
    """SGLang asks for the GPU's generation as it resolves a sparse model's arguments."""
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
