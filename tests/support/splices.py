"""Holds sampled answers to the target's distribution while lookup guesses, and breaks that."""

import contextlib

import torch

from specdial.control.modes import depth_of
from specdial.runtime.lookup import chances
from specdial.wrapping import swapped
from support.distribution import EVERYONE, PROMPT, exact, fit
from support.lookups import hold

_PLANTED = contextlib.ExitStack()


def stale_chances(probe):
    """The verify reads what the draft thought of its own guesses, and nothing for the others."""

    def probabilities(own, guesses, spliced, vocabulary):
        whole = torch.full((*guesses.shape, vocabulary), 1 / vocabulary)
        if own is not None:
            whole[:, : own.shape[1]] = own
        return whole

    stale = {"candidates": lambda tokens, odds, *_: (tokens, odds), "edit_logits": lambda *_: None}
    _PLANTED.enter_context(swapped(chances, probabilities=probabilities, **stale))


def spliced_too_late(probe):
    """The target's pass has other guesses than those that are then accepted."""
    target = probe.scheduler.tp_worker.model_runner
    stock = target.forward

    def forward(batch, *args, **kwargs):
        if batch.forward_mode.is_target_verify():
            rows = batch.input_ids.view(batch.batch_size, -1)
            batch.input_ids = rows[:, :1].expand_as(rows).flatten()
        return stock(batch, *args, **kwargs)

    _PLANTED.enter_context(swapped(target, forward=forward))


def mend(probe):
    _PLANTED.close()


def likeliest(chances_of):
    return max(chances_of, key=chances_of.get)


def assert_exact(models, server, faults, choose=likeliest):
    """`faults` has each mode to test, with a wrong splice that the test must catch in it.

    The prompt holds the chosen answer. So a batch has requests with a long match and without.
    """
    prompt = [*PROMPT, *choose(exact(models)), *PROMPT]
    expected = exact(models, prompt=prompt)
    for mode, fault in faults.items():
        server.probe("call", hold, mode)
        before = server.status()["lookup_accepted_tokens"]
        p_value, accepted = fit(server, "keep", expected, prompt)
        assert p_value > 0.001, mode
        assert {step["mode_number"] for step in server.probe("record")[0]} == {mode}
        ours = server.status()["lookup_accepted_tokens"] - before
        assert ours > 20, f"few guesses of lookup's were accepted in mode {mode}"
        if mode == depth_of(mode) and server.status()["method"] != "LOOKUP":
            assert ours < accepted, "no request kept the draft's guesses"
        server.probe("call", fault)
        try:
            assert _is_caught(server, expected, prompt), f"{fault.__name__} passes in mode {mode}"
        finally:
            server.probe("call", mend)


def _is_caught(server, expected, prompt):
    try:
        return fit(server, "keep", expected, prompt, samples=EVERYONE)[0] < 1e-4
    except AssertionError as error:
        return "an answer that the target never gives" in str(error)
