"""Lives in a scheduler process: delays arrivals to exact steps, and reads the draft's state."""

import re
import threading
from multiprocessing.connection import Listener

import torch
from sglang.srt.managers.scheduler import Scheduler

from specdial.wrapping import wrap


def install(folder):
    def start(stock, scheduler, *args, **kwargs):
        stock(scheduler, *args, **kwargs)
        probe = Probe(scheduler)
        rank = torch.distributed.get_rank()
        listener = Listener(f"{folder}/probe-{rank}")
        threading.Thread(target=probe.serve, args=(listener,), daemon=True).start()

    wrap(Scheduler, "__init__", start)


class Probe:
    def __init__(self, scheduler):
        self.scheduler, self.between_steps = scheduler, threading.Lock()
        self.held, self.steps, self.snapshots = [], [], None
        wrap(scheduler, "_add_request_to_queue", self._arrive)
        wrap(scheduler, "get_next_batch_to_run", self._admit)
        wrap(scheduler, "run_batch", self._run)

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

    def _arrive(self, stock, req, *args, **kwargs):
        """A request whose id starts with "at7-" joins the queue after 7 decode steps."""
        due = re.match(r"at(\d+)-", req.rid)
        if due and not hasattr(req, "was_held"):
            req.was_held = True
            self.held.append((int(due[1]), lambda: stock(req, *args, **kwargs)))
        else:
            stock(req, *args, **kwargs)

    def _admit(self, stock, *args, **kwargs):
        now = len(self.steps)
        if self.held and not (self.scheduler.last_batch or self.scheduler.waiting_queue):
            now = max(now, min(due for due, _ in self.held))
        for due, admit in self.held:
            if due <= now:
                admit()
        self.held = [entry for entry in self.held if entry[0] > now]
        return stock(*args, **kwargs)

    def _run(self, stock, batch, *args, **kwargs):
        with self.between_steps:
            decoding = not (batch.forward_mode.is_extend() or batch.is_extend_in_batch)
            if decoding and self.snapshots is not None:
                self._snapshot(batch.reqs)
            counters = self.attached.switch.counters if self.attached else None
            count, before = len(batch.reqs), counters and counters.draft_forwards
            result = stock(batch, *args, **kwargs)
            if decoding:
                step = {"requests": count, "graph": bool(result.can_run_cuda_graph)}
                if counters:
                    step["on"] = self.attached.switch.decision.speculate
                    step["draft_forwards"] = counters.draft_forwards - before
                self.steps.append(step)
            return result

    def _draft_cache(self):
        return self.attached.draft.runner.token_to_kv_pool.get_kv_buffer(0)

    def _snapshot(self, reqs):
        table = self.scheduler.req_to_token_pool.req_to_token
        for req in reqs:
            if not req.finished():
                slots = table[req.req_pool_idx, : req.seqlen - 1].long()
                rows = torch.cat([cache[slots].flatten(1) for cache in self._draft_cache()], 1)
                self.snapshots[req.rid] = rows.float().numpy()

    def reset(self, watch_draft=False):
        """A flush leaves K and V in place, where an earlier run's could plug this run's holes."""
        self.steps, self.snapshots = [], {} if watch_draft else None
        if watch_draft is True:
            for cache in self._draft_cache():
                cache[:] = torch.ones(cache.shape[1:]).to(cache.dtype)

    def record(self):
        return self.steps, self.snapshots

    def graphs(self):
        """The batch sizes of the graphs for off steps and for verifying."""
        target = self.attached.steps.target
        return sorted(target.view.graph_runner.graphs), sorted(target.runner.graph_runner.graphs)

    def check_fill(self, mistake):
        from support.faults import wrong_fill

        draft = self.attached.draft
        return draft.check(wrong_fill(draft.fill, mistake), self.scheduler.tp_group)
