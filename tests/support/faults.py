"""Ways to break the switch on purpose. Each runs before a server starts."""

import copy

import torch

from specdial.catalog import methods
from specdial.catalog.supported import RELEASES
from specdial.runtime.step_loop import StepLoop
from specdial.runtime.upkeep import coverage, fill, forward_fill, parking
from specdial.wrapping import on_import, wrap
from support import HAS_V1, RELEASE, late_faults
from support.attachment import GRAPH_RUNNER, adapter, after_attaching, of_target
from support.capture_faults import refused_decode, refused_width  # noqa: F401

# These make a check at start-up fail, and no flag or config foretells that.
UNFORESEEABLE = ("miswritten_fill", "unsound_paths", "cut_too_early", "nothing_proved")
UNFORESEEABLE += ("refused_decode", "wrong_index_keys")


def skipped_fill():
    after_attaching(lambda attached: wrap(attached.driver.upkeep.fill, "write", lambda *args: None))


def resume_forgotten():
    """The draft makes its pass, but the step goes on with the guesses from before it."""
    after_attaching(lambda _: wrap(parking, "merge", lambda *args: None))


def skipped_context():
    after_attaching(lambda attached: wrap(attached.driver, "fill", lambda *args: None))


def cut_too_early():
    coverage.why_not_by_rows = lambda *_: "a test says so"
    adapter("cutting").run = lambda *args, **kwargs: None


def nothing_proved():
    from specdial.releases.common import selfcheck

    def prove(checker):
        raise selfcheck.CannotCheck("a test says so")

    selfcheck.Checker._prove = prove


def miswritten_fill():
    def write(stock, self, features, tokens, positions, slots):
        stock(self, features, tokens, positions + 1, slots)

    wrap(fill.Eagle3Fill, "write", write)
    wrap(forward_fill.ForwardFill, "write", write)


def only_v1_hooked():
    del methods.named("EAGLE3").drivers[RELEASES[RELEASE].adapter]["EAGLEWorkerV2"]


def off_step_in_verify_graph():
    after_attaching(
        lambda attached: attached.driver.depths.variants[0].changes[-1][1].pop(GRAPH_RUNNER)
    )


def stale_attention_buffer():
    def change(attached):
        wrap(of_target(attached, 0, "attn_backend"), "plan_graph", lambda *args: None)

    after_attaching(change)


def wrong_fill(right, mistake):
    def write(features, tokens, positions, slots):
        if mistake == "position":
            positions = positions + 1
        elif mistake == "token":
            tokens = tokens.roll(1)
        elif mistake == "state":
            features = features.roll(1, 0)
        elif mistake == "last row":
            slots = slots * (slots < slots.max())
        right.write(features, tokens, positions, slots)

    wrong = copy.copy(right)
    wrong.write = write
    return wrong


def length_off_by_one():
    """After an off step, a request's next step starts one position early."""

    def shorten(stock, loop, run_batch, batch, *args, **kwargs):
        if not loop.switch.decision.depth and batch.forward_mode.is_decode():
            batch.seq_lens, batch.seq_lens_cpu = batch.seq_lens - 1, batch.seq_lens_cpu - 1
        return stock(loop, run_batch, batch, *args, **kwargs)

    wrap(StepLoop, "_run_batch", shorten)


def _at_depth(depth, around_forward):
    """`around_forward` gets the attachment, the target's forward and its arguments."""

    def change(attached):
        def forward(stock, batch, *args, **kwargs):
            if attached.loop.step.depth == depth and not attached.loop.step.prefill:
                return around_forward(attached, stock, batch, *args, **kwargs)
            return stock(batch, *args, **kwargs)

        wrap(attached.scheduler.tp_worker.model_runner, "forward", forward)

    after_attaching(change)


def state_at_full_stride(depth=2):
    """As a hybrid's fault was: the step's logits are right, but it leaves other rows' state."""

    def forward(attached, stock, batch, *args, **kwargs):
        result = stock(batch, *args, **kwargs)
        slots, full = batch.out_cache_loc, attached.budget.plan.widths[attached.switch.full_depth]
        rows = torch.arange(batch.batch_size)[:, None] * full + torch.arange(
            attached.budget.plan.widths[depth]
        )
        pool = attached.scheduler.tp_worker.model_runner.token_to_kv_pool
        for cache in pool.get_kv_buffer(0):
            cache[slots] = cache[slots[rows.flatten() % len(slots)]]
        return result

    _at_depth(depth, forward)


def stale_lengths(depth=1):
    """This depth's graphs replay with the lengths of their previous step."""
    previous = {}

    def plan(stock, reqs, lens, *args):
        stale, previous[len(lens)] = previous.get(len(lens), lens), lens.clone()
        return stock(reqs, torch.minimum(stale, lens), *args)

    after_attaching(
        lambda attached: wrap(of_target(attached, depth, "attn_backend"), "_plan_graph", plan)
    )


def off_at_wrong_positions(modes=("DECODE", "TARGET_VERIFY")):
    def forward(attached, stock, batch, *args, **kwargs):
        if batch.forward_mode.name in modes:
            batch.positions = batch.positions + 1
        return stock(batch, *args, **kwargs)

    _at_depth(0, forward)


def unsound_paths():
    """Each leaves a sound way to serve. Only later releases have a second form of off step."""
    state_at_full_stride()
    stale_lengths()
    if not HAS_V1:
        off_at_wrong_positions(["DECODE"])


def unsound_lookups():
    """One mode without the draft is wrong, and so are the last nodes of the widest verify."""

    def alone(attached, stock, batch, *args, **kwargs):
        if not attached.loop.step.drafted:
            batch.positions = batch.positions + 1
        return stock(batch, *args, **kwargs)

    def wide(attached, stock, batch, *args, **kwargs):
        batch.input_ids = batch.input_ids * (torch.arange(len(batch.input_ids)) % 16 < 12)
        return stock(batch, *args, **kwargs)

    _at_depth(3, alone)
    _at_depth(15, wide)


def wrong_beyond_the_window_or_after_accepting():
    _at_depth(1, late_faults.no_window)
    _at_depth(2, late_faults.drafts_not_kept)
    late_faults.check_weakly_first()


def wrong_after_accepting():
    _at_depth(1, late_faults.drafts_not_kept)
    late_faults.check_weakly_first()


def wrong_index_keys():
    _at_depth(0, late_faults.index_keys_negated)
    late_faults.check_weakly_first()


def slot_not_freed():
    def take_slot(stock, *args):
        if not taken:
            taken.append(allocator.alloc(1))
        return stock(*args)

    def change(attached):
        nonlocal allocator
        allocator = attached.scheduler.tp_worker.model_runner.token_to_kv_pool_allocator
        wrap(attached.driver.draft, "after_decode", take_slot)

    taken, allocator = [], None
    after_attaching(change)


def rank_decides_alone():
    """Ranks that disagree would wait on each other for ever, so these compare first and stop."""

    def decide(stock, batch):
        step = stock(batch)
        depths = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(depths, step.depth)
        assert len(set(depths)) == 1, f"the ranks chose depths {sorted(depths)}"
        return step

    adapter("wiring").Wiring.has_dp_attention = property(lambda _: False, lambda *_: None)
    after_attaching(lambda attached: wrap(attached.loop, "_decide", decide))


def penalties_of_the_root():
    """Every position of a chain gets the counts of its first, as in stock SGLang before 1.0.1."""
    from specdial.runtime.requests.penalties import Penalties

    def same_counts(stock, penalties, seen, generated, vocabulary):
        return stock(penalties, seen, generated[:, :1].expand_as(generated), vocabulary)

    def of_the_root(stock, rows, logits, verify_rows):
        for node in logits.view(-1, verify_rows.width, logits.shape[-1]).unbind(1):
            rows.apply(node)

    wrap(Penalties, "_counts", same_counts)
    on_import("sglang.srt.sampling.penalties")(
        lambda module: wrap(module.PenaltyRows, "apply_verify", of_the_root)
    )


def segments_of_the_full_depth(depth=1):
    """This depth's steps write their adapters where the full depth's graphs look for them."""

    def change(attached):
        depths = attached.driver.depths
        backend = depths.target.lora_manager.lora_backend
        for _, assigned in depths.at(depth).part(backend).changes:
            del assigned["cuda_graph_batch_info"]

    after_attaching(change)
