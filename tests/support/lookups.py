"""Lookup's rule in plain Python, random cases of it, and a server in each of its modes."""

import random
from types import SimpleNamespace

import psutil
import torch

from specdial.control.modes import LONGEST_MATCH, drafted_of
from specdial.control.policy import FixedPolicy
from specdial.runtime.lookup.scan import COPYING, Query
from specdial.wrapping import wrap
from support.runs import Request, prompts, run

VOCABULARY, PLACEHOLDER = 50, 1_000_123


def looked_up(text, depth, bookmark, start=0, vocabulary=VOCABULARY):
    """The length of the longest earlier match of the text's end, its guesses and the new bookmark.

    `start` is the position of the text's first token.
    """

    def matched(end):
        pairs = zip(reversed(text[: end + 1]), reversed(text[-LONGEST_MATCH:]), strict=False)
        return [*(ours == theirs for ours, theirs in pairs), False].index(False)

    ends = sorted(range(len(text) - 1), key=lambda end: start + end + 1 < bookmark)
    end = max(ends, key=matched)
    length = matched(end)
    end = end if length else len(text) - 2
    longer = list(text)
    for step in range(depth):
        longer.append(longer[end + 1 + step])
    guesses = [token if token < vocabulary else text[-1] for token in longer[len(text) :]]
    return length, guesses, start + end + 1 if length >= COPYING else bookmark


def random_text(rng, length):
    """With copies of itself, and an image's placeholders."""
    text = [rng.randrange(8)]
    while len(text) < length - 1:
        start = rng.randrange(len(text))
        parts = [text[start : start + rng.randint(1, 40)], [rng.randrange(VOCABULARY)]]
        text += rng.choices([*parts, [PLACEHOLDER] * 2], [5, 5, 1])[0]
    text = text[:length] if len(text) >= length else [*text, 0]
    return [*text[:-1], text[-1] % VOCABULARY]


def random_query(seed, requests=6):
    """The texts as far as they are in reach, a table whose rings hold them, and the query."""
    rng, depth, reach = random.Random(seed), (1, 3, 7, 15)[seed % 4], 100
    table = torch.randint(8, (requests + 2, reach + 32), generator=torch.manual_seed(seed)).int()
    rows = rng.sample(range(len(table)), requests)
    texts = [random_text(rng, rng.choice([2, 9, 60, 101, 300])) for _ in rows]
    for row, text in zip(rows, texts, strict=True):
        for position, token in enumerate(text[:-1]):
            table[row, position % table.shape[1]] = token
    drafts = torch.randint(VOCABULARY, (20, requests)).T[:, 1 : 1 + rng.randint(0, depth)]
    lengths, roots = torch.tensor([(len(text) - 1, text[-1]) for text in texts]).T.contiguous()
    rows, bookmarks = torch.tensor(rows), table.new_zeros(len(table))
    bookmarks[rows] = (lengths * torch.rand(requests)).int()
    query = Query(bookmarks, rows, lengths, roots.int(), drafts, depth, 4, reach, VOCABULARY)
    return [text[-reach - 1 :] for text in texts], table, query


def verifies(request, answer, depth):
    """How many steps lookup alone takes for this answer."""
    whole, length, steps = [*request.prompt, *answer], len(request.prompt) + 1, 0
    bookmark = 0
    while length < len(whole):
        _, guesses, bookmark = looked_up(whole[:length], depth, bookmark, vocabulary=PLACEHOLDER)
        for guess in guesses:
            if whole[length : length + 1] != [guess]:
                break
            length += 1
        length, steps = length + 1, steps + 1
    return steps


def hold(probe, mode):
    """Runs every step in this mode, until the next live change."""
    switch = probe.attached.switch
    switch.force(FixedPolicy(mode))


def stretch(probe):
    """None if `auto` keeps to its table."""
    switch = probe.attached.switch
    return switch.auto.stretch if switch.lookups and switch.lookups.by_stretch else None


def assert_every_mode(models, server, **options):
    """For any tiny model. A bias confines its answers to three tokens, so that they repeat."""
    few = [5, 17, 60]
    sampling = {"logit_bias": dict.fromkeys(map(str, few), 50)}
    requests = [Request(prompt, 20, sampling=sampling) for prompt in prompts(2, seed=4)]
    modes = server.probe("modes")[1:]
    assert server.probe("status")["lookup"]
    for mode in sorted(modes, key=drafted_of, reverse=True):
        server.probe_all("call", hold, mode)
        before = sum(each["lookup_accepted_tokens"] for each in server.probe_all("status"))
        held = run(server, requests, "keep", **options)
        for request, answer in zip(requests, held.tokens, strict=True):
            logits = models.logits([*request.prompt, *answer])[len(request.prompt) - 1 : -1]
            assert answer == [few[best] for best in logits[:, few].argmax(1)], mode
        assert {step["mode_number"] for step in held.steps} == {mode}
        after = sum(each["lookup_accepted_tokens"] for each in server.probe_all("status"))
        assert after > before, f"no guess of lookup's was accepted in mode {mode}"


def mapped_files(probe):
    return [each.path for each in psutil.Process().memory_maps()]


def hooked_for_beams(probe):
    return hasattr(probe.scheduler.update_running_batch, "__wrapped__")


def timed_steps(probe):
    learner = probe.attached.switch.learner
    return sum(learner.planner.timed) + len(learner.timings)


def retract_often(probe, interval):
    """SGLang's own test switch. With no interval it is off again."""
    from sglang.srt.managers import scheduler

    scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = bool(interval), interval or 1


def compile_kernels():
    """Launches them with a driver that has an H100's name and nothing else. Returns their count."""
    import triton
    from triton.backends.compiler import GPUTarget

    from specdial.runtime.lookup import kernel

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    binaries = []

    def compile_only(stock, *args, warmup, **kwargs):
        binaries.append(stock(*args, warmup=True, **kwargs).asm["cubin"])

    for each in (kernel._score, kernel._splice):
        wrap(each, "run", compile_only)
    kernel.splice(*random_query(3)[1:])
    return len(binaries)
