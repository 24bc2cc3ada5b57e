"""The step loop, between a fake scheduler and a fake driver."""

import contextlib
import enum
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from specdial.control.load import OPT_OUT
from specdial.control.lookup_yields import Stretch
from specdial.control.modes import Lookups
from specdial.control.settings import Settings
from specdial.control.status import SwitchStatus
from specdial.control.switch import Switch
from specdial.runtime.clock import StepClock
from specdial.runtime.requests.accept_rates import ProposedDrafts
from specdial.runtime.requests.hidden import FinalStates
from specdial.runtime.requests.sampling import SamplingGuard
from specdial.runtime.step_loop import Serving, StepLoop
from specdial.runtime.upkeep.ways import SharingCache

WIDTHS = {0: 1, 3: 4}
ACCEPTED = 2


class Mode(enum.Enum):
    DECODE, EXTEND, PREBUILT = range(3)

    def is_decode(self):
        return self is Mode.DECODE

    def is_extend(self):
        return self is Mode.EXTEND

    def is_prebuilt(self):
        return self is Mode.PREBUILT


class Request:
    multimodal_inputs, seqlen = None, 10

    def __init__(self, speculate=True, return_logprob=False):
        self.sampling_params = SimpleNamespace(custom_params={"speculate": speculate})
        self.return_logprob = return_logprob
        self.spec_correct_drafts_histogram = []

    def finished(self):
        return False


class Driver:
    """Parks its requests on an off step, as a driver with a fill does."""

    upkeep = SharingCache()

    def __init__(self):
        self.any_parked, self.calls = False, []

    def prepare(self, batch):
        pass

    def resume(self, batch):
        self.any_parked = False
        self.calls.append("resume")

    def forward(self, stock, batch, step):
        assert step.prefill or not (step.depth and self.any_parked), "a parked request drafts"
        self.any_parked |= not step.depth
        self.calls.append(step.depth)
        rows = range(len(batch.reqs))
        accepted = [0 if row in step.declining else ACCEPTED for row in rows]
        return SimpleNamespace(accepted=accepted, specdial_notes=None)

    def accepted(self, result):
        return result.accepted


class Server:
    """Stands for the scheduler and the sampling."""

    spec_num_forward_ct = 0

    def __init__(self, disaggregated=False, switch=None):
        self.draft_worker = SimpleNamespace(forward_batch_generation=lambda batch: None)
        self.running_batch = SimpleNamespace(reqs=[])
        self.declined, self.counted_drafts = [], []
        self.driver, self.switch = Driver(), switch or Switch(Settings(2), WIDTHS, graphs=False)
        self.loop = StepLoop(
            self,
            Serving(Mode.DECODE, multimodal=False, disaggregated=disaggregated, overlaps=True),
            self.switch,
            self.driver,
            self,
            SamplingGuard(["return_logprob"], [OPT_OUT]),
            StepClock(torch.device("cpu")),
            FinalStates(torch.nn.Module()),
            ProposedDrafts(WIDTHS, 3),
        )
        self.loop.proposed.attach(self)
        self.loop.install()

    def run_batch(self, batch):
        if batch.forward_mode is Mode.PREBUILT:
            return SimpleNamespace()
        return self.draft_worker.forward_batch_generation(batch)

    def process_batch_result(self, batch, result):
        self.spec_num_forward_ct += len(batch.reqs)
        self.counted_drafts.append(self.specdial_proposed)

    def prepare(self, reqs):
        pass

    def declining(self, batch, rows):
        self.declined.append(rows)
        return contextlib.nullcontext()

    def launch(self, reqs, mode=Mode.DECODE):
        batch = SimpleNamespace(reqs=reqs, forward_mode=mode, is_extend_in_batch=False)
        return batch, self.run_batch(batch)

    def step(self, reqs, mode=Mode.DECODE):
        self.process_batch_result(*self.launch(reqs, mode))

    def counts(self, *names):
        return [self.switch.status()[name] for name in names]


def requests(count):
    return [Request() for _ in range(count)]


def test_it_goes_off_above_the_threshold_and_resumes_once():
    server, reqs = Server(), requests(3)
    for count in (2, 3, 3, 2, 2):
        server.step(reqs[:count])
    assert server.driver.calls == [3, 0, 0, "resume", 3, 3]
    assert server.counts("speculative_steps", "plain_steps", "switches") == [3, 2, 2]
    assert server.counts("verified_requests", "accepted_tokens") == [6, 6 * ACCEPTED]
    spent = server.switch.ledger.spent
    assert (spent[3, "threshold"].tokens, spent[0, "threshold"].tokens) == (1 + ACCEPTED, None)


def test_a_result_that_comes_a_step_late_is_counted_as_its_own_step():
    server, reqs = Server(), requests(3)
    on = server.launch(reqs[:2])
    off = server.launch(reqs)
    server.process_batch_result(*on)
    server.launch(reqs[:1])
    server.process_batch_result(*off)
    assert server.counted_drafts == [2 * 3, 2 * 3]
    assert server.counts("verified_requests", "accepted_tokens") == [2, 2 * ACCEPTED]


def test_a_request_that_declines_leaves_its_neighbour_speculating():
    server, reqs = Server(), [Request(), Request(speculate=False)]
    server.step(reqs)
    server.step(reqs)
    server.step(reqs[1:])
    assert server.driver.calls == [3, 3, 0]
    assert server.declined == [(1,), (1,), (0,)]
    assert server.counts("verified_requests", "accepted_tokens") == [2, 2 * ACCEPTED]


def test_a_request_that_no_verify_can_serve_turns_its_batch_off():
    server, reqs = Server(), [Request(), Request(return_logprob=True)]
    server.step(reqs)
    assert "return_logprob" in server.switch.status()["reason"]
    server.step(reqs[:1])
    assert server.driver.calls == [0, "resume", 3]


@pytest.mark.parametrize(
    ("running", "disaggregated", "depth"), [(1, False, 3), (2, False, 0), (2, True, 3)]
)
def test_a_prefill_drafts_if_the_next_step_or_a_peer_would(running, disaggregated, depth):
    server = Server(disaggregated)
    server.running_batch.reqs = requests(running)
    server.step(requests(1), Mode.EXTEND)
    assert server.driver.calls == [depth]
    assert server.counts("speculative_steps", "plain_steps", "verified_requests") == [0, 0, 0]


def test_a_batch_that_stays_as_it_is_follows_a_change_of_the_setting():
    server = Server()
    batch, _ = server.launch(requests(2))
    for threshold in (None, None, 1, None, 2, None):
        if threshold:
            server.switch.change_to(Settings(threshold))
        server.run_batch(batch)
    assert server.driver.calls == [3, 3, 3, 0, 0, "resume", 3, 3]
    assert server.counts("speculative_steps", "plain_steps", "switches") == [5, 2, 2]


@pytest.mark.parametrize(("answer", "share"), [(range(20, 40), 1), (range(100, 120), 0)])
def test_auto_learns_from_the_answers_of_off_steps_how_much_they_repeat(answer, share):
    switch = Switch(Settings(auto=True), WIDTHS, graphs=False, lookups=Lookups(has_draft=False))
    server, reqs = Server(switch=switch), requests(12)
    for req in reqs:
        req.origin_input_ids, req.output_ids = list(range(60)), list(answer)
    server.running_batch.reqs = reqs
    switch.auto.follow(switch.auto.plan._replace(modes=[0] * len(switch.auto.plan.modes)))
    for _ in range(7):
        server.step(reqs)
    server.launch(reqs)
    assert server.counts("verified_requests") == [0]
    assert switch.learner.planner.lookup.share.value == pytest.approx(share, abs=0.17)


@pytest.mark.parametrize("joining", [None, Mode.EXTEND])
def test_a_verify_that_is_counted_after_a_request_has_joined_starts_no_stretch(joining):
    lookups = Lookups(has_draft=False, by_stretch=True)
    server = Server(switch=Switch(Settings(auto=True), WIDTHS, graphs=False, lookups=lookups))
    batch, result = server.launch(requests(1))
    result.accepted, result.next_token_ids = [3], torch.tensor([7, 8, 9, 10])
    result.specdial_notes = torch.tensor([[24, 7, 0]])
    if joining:
        server.launch(requests(1), joining)
    server.process_batch_result(batch, result)
    assert server.switch.auto.stretch is (Stretch.MIXED if joining else Stretch.COPYING)


def test_a_prebuilt_batch_is_no_step():
    server = Server()
    server.step(requests(1), Mode.PREBUILT)
    assert server.driver.calls == []
    assert server.counts("speculative_steps", "plain_steps") == [0, 0]


def test_the_status_has_the_declared_fields():
    assert Server().switch.status().keys() == SwitchStatus.__annotations__.keys()


def test_the_loop_imports_no_sglang():
    code = "import sys, specdial.runtime.step_loop; print(*sys.modules)"
    assert "sglang" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
