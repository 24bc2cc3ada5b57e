"""Lives in a scheduler process: records its steps, and answers what the tests ask of its state."""

import copy
import gc
import random
import sys
import threading
from multiprocessing.connection import Listener

import psutil
import torch
from sglang.srt.managers.scheduler import Scheduler

from specdial.control.policy import Decision
from specdial.cpu import sparse
from specdial.cpu.attention import read
from specdial.wrapping import wrap
from support import attachment, faults, second_opinion, tracing
from support.arrivals import Arrivals


def install(folder, foreseeable=True):
    def start(stock, scheduler, *args, **kwargs):
        stock(scheduler, *args, **kwargs)
        if scheduler.specdial and foreseeable:
            second_opinion.assert_foresaw_status(folder, scheduler.specdial.status())
        probe = Probe(scheduler)
        rank = torch.distributed.get_rank()
        listener = Listener(f"{folder}/probe-{rank}")
        threading.Thread(target=probe.serve, args=(listener,), daemon=True).start()

    wrap(Scheduler, "__init__", start)


class Flipper:
    def __init__(self, depths, chance, seed):
        self.depths, self.chance, self.random, self.on = depths, chance, random.Random(seed), True

    def decode(self, requests):
        self.on ^= self.random.random() < self.chance
        return Decision(self.random.choice(self.depths) if self.on else 0, "flipped by the probe")

    def prefill(self, running, admitted):
        return self.random.random() < 0.5


class Probe:
    def __init__(self, scheduler):
        self.scheduler, self.between_steps = scheduler, threading.Lock()
        self.steps, self.snapshots = [], None
        self.traced = self.layer_calls = self.head_calls = self.mode = self.operations = None
        self.mixed_batches = 0
        self.block_states = None
        self.arrivals = Arrivals(scheduler, self.count_steps)
        wrap(scheduler, "run_batch", self._run)
        wrap(scheduler.tp_worker.model_runner, "forward", self._note_mode)

    @property
    def attached(self):
        return self.scheduler.specdial

    def serve(self, listener):
        while True:
            with listener.accept() as connection:
                name, args = connection.recv()
                try:
                    with self.between_steps, torch.no_grad():
                        connection.send(getattr(self, name)(*args))
                except Exception as error:
                    connection.send(RuntimeError(repr(error)))

    def _note_mode(self, stock, batch, *args, **kwargs):
        self.mode = batch.forward_mode.name
        return stock(batch, *args, **kwargs)

    def _run(self, stock, batch, *args, **kwargs):
        with self.between_steps:
            self.mixed_batches += batch.forward_mode.is_mixed()
            decoding = not (batch.forward_mode.is_extend() or batch.is_extend_in_batch)
            if decoding and self.snapshots is not None:
                self._snapshot(batch)
            counters = self.attached.switch.counters if self.attached else None
            count, before = len(batch.reqs), counters and copy.copy(counters)
            result = stock(batch, *args, **kwargs)
            if decoding:
                step = {"requests": count, "graph": bool(result.can_run_cuda_graph)}
                step["mode"] = self.mode  # of the target's pass
                if counters:
                    step["depth"] = self.attached.switch.decision.depth
                    step["mode_number"] = self.attached.switch.decision.mode
                    step["on"] = step["depth"] > 0
                    for name in ("draft_forwards", "caught_up_tokens"):
                        step[name] = getattr(counters, name) - getattr(before, name)
                if self.operations:
                    step["operations"], self.operations.names = self.operations.names, []
                self.steps.append(step)
            return result

    def _draft_cache(self):
        """Of the last layer, which in a draft model depends on everything before it."""
        pool = self.attached.driver.draft.runner.token_to_kv_pool
        pool = getattr(pool, "full_kv_pool", pool)
        return pool.get_kv_buffer(pool.layer_num - 1)

    def _draft_rows(self, slots):
        parts = [read(cache, slots, torch.float32).flatten(1) for cache in self._draft_cache()]
        pool = self.attached.driver.draft.runner.token_to_kv_pool
        for pages in getattr(pool, "index_k_with_scale_buffer", ()):
            parts.append(sparse.read_keys(pages, slots))
        return torch.cat(parts, 1)

    def _snapshot(self, batch):
        table = self.scheduler.req_to_token_pool.req_to_token
        for req, row in zip(batch.reqs, batch.req_pool_indices, strict=True):
            if not req.finished():
                slots = table[row, : req.seqlen - 1].long()
                self.snapshots[req.rid] = self._draft_rows(slots).numpy()

    def reset(self, watch_draft=False):
        """A flush leaves K and V in place, where an earlier run's could plug this run's holes."""
        self.arrivals.aborts.clear()
        self.steps, self.snapshots = [], {} if watch_draft else None
        if watch_draft is True:
            for cache in self._draft_cache():
                cache[:] = torch.ones(cache.shape[1:]).to(cache.dtype)
            pool = self.attached.driver.draft.runner.token_to_kv_pool
            for pages in getattr(pool, "index_k_with_scale_buffer", ()):
                pages.zero_()

    def gather(self, count):
        """Admits nothing until this many requests have come, so that several calls act as one."""
        self.arrivals.awaited = count

    def flip(self, chance, seed=0):
        """Changes mode with this chance on each step, at any depth, until the next live change."""
        switch = self.attached.switch
        switch.force(Flipper(switch.modes[1:], chance, seed))

    def call(self, function, *args):
        """Runs a function of another module of `support` here, and gives it this probe."""
        return function(self, *args)

    def modes(self):
        return self.attached.switch.modes

    def plan(self):
        return self.attached.switch.auto.plan

    def timed_depths(self):
        return self.attached.switch.learner.planner.costs.seen

    def tokens_timed_catching_up(self):
        return self.attached.switch.learner.planner.catch_up.tokens

    def seed(self, value):
        torch.manual_seed(value)

    def held_slots(self):
        """KV slots and request rows that are neither free nor evictable."""
        scheduler, rows = self.scheduler, self.scheduler.req_to_token_pool
        free = scheduler.token_to_kv_pool_allocator.available_size()
        slots = scheduler.max_total_num_tokens - free - scheduler.tree_cache.evictable_size()
        return slots, rows.size - rows.available_size()

    def status(self):
        """0.5.9 does not answer /server_info before its first request."""
        return self.attached.status()

    def cached_slots(self):
        return self.scheduler.tree_cache.evictable_size()

    def memory(self):
        gc.collect()
        return {"blocks": sys.getallocatedblocks(), "rss": psutil.Process().memory_info().rss}

    def count_mixed_batches(self):
        """Since the server started."""
        return self.mixed_batches

    def count_steps(self):
        return len(self.steps)

    def record(self):
        return self.steps, self.snapshots

    def graphs(self):
        """The batch sizes of the target's graphs, by depth."""
        runners = {
            d: attachment.of_target(self.attached, d, attachment.GRAPH_RUNNER)
            for d in self.attached.budget.plan.widths
        }
        return {depth: runner.capture_bs for depth, runner in runners.items()}

    def count_draft_layer(self):
        """Passes of the draft's MLP since the last call, counted without specdial's help."""
        if self.layer_calls is None:
            mlp = self.scheduler.draft_worker.draft_worker.draft_runner.model.model.layers[0].mlp
            mlp.register_forward_hook(lambda *_: self.layer_calls.append(1))
        count, self.layer_calls = len(self.layer_calls or []), []
        return count

    def count_draft_heads(self):
        """The same for the draft's head, which every architecture has."""
        if self.head_calls is None:
            model = self.attached.driver.draft.runner.model
            head = model.norm if self.attached.method.drafts_a_block else model.logits_processor
            head.register_forward_hook(lambda *_: self.head_calls.append(1))
        count, self.head_calls = len(self.head_calls or []), []
        return count

    def watch_block_draft(self):
        """From now on, keeps the output of each pass for one request, by the request's length."""

        def note_output(stock, tokens, positions, batch, **kwargs):
            output = stock(tokens, positions, batch, **kwargs)
            if batch.batch_size == 1:
                self.block_states[int(positions[0])] = output.hidden_states.numpy().copy()
            return output

        if self.block_states is None:
            model = self.attached.driver.draft.runner.model
            wrap(model, "forward", note_output)
        self.block_states = {}

    def block_draft_states(self):
        states, self.block_states = self.block_states, {}
        return states

    def fill_form(self):
        upkeep = self.attached.driver.draft.upkeep
        return type(getattr(upkeep, "fill", upkeep)).__name__

    def count_operations(self):
        """From now on, each step notes its torch operations outside graphs, views aside."""
        self.operations = tracing.count_operations(self.scheduler)

    def scratch_rows(self):
        backend = self.scheduler.tp_worker.model_runner.attn_backend.linear_attn_backend
        return backend.state_pool.mamba_cache.intermediate_ssm.shape[1]

    def trace(self):
        """From now on, notes the files of specdial that the scheduler runs."""
        self.traced = tracing.trace_files(self.scheduler)

    def traced_files(self):
        return self.traced

    def wrapped_functions(self):
        return tracing.wrapped_functions()

    def check_fill(self, mistake):
        draft = self.attached.driver.draft
        return draft.check(faults.wrong_fill(draft.upkeep.fill, mistake))
