"""Checks each way in which a step takes lookup's guesses, and times lookup's kernel."""

from typing import NamedTuple

from specdial.control.modes import FIRST_TRUST
from specdial.operating.client import Client, greedy
from specdial.tools.gpucheck import measure, request_kinds
from specdial.tools.gpucheck.measure import Step, Tokens
from specdial.tools.gpucheck.report import Finding
from specdial.tools.server import Server

REQUESTS, TOKENS, WIDTH = 256, 131072, 16  # of the kernel's timing
VOCABULARY = 128256
ANSWER = 160  # tokens, which last for several turns of each mode


class Served(NamedTuple):
    sampling: dict[str, object]
    outputs: Tokens
    accepted: int  # of lookup's guesses
    steps: list[Step]


def _accepted(server: Server) -> int:
    return sum(status["lookup_accepted_tokens"] for status in server.statuses())


def serve(server: Server, ids: Tokens) -> Served:
    """A bias confines the answers to a few tokens, so that they repeat themselves on any model."""
    sampling = greedy(ANSWER, logit_bias={str(token): 50 for token in sorted(set(ids[0]))[:3]})
    marker, before = server.folder / "lookups", _accepted(server)
    with measure.recording(server, waits=True) as steps:
        marker.touch()
        replies = server.generate(ids[:2], sampling)
        # So many may have been accepted that some modes have not had their turn.
        replies += server.generate(ids[:2], sampling)
    marker.unlink()
    server.set(speculative_disable_batch_threshold=measure.THRESHOLD)
    outputs = [reply["output_ids"] for reply in replies]
    return Served(sampling, outputs, _accepted(server) - before, steps)


def judge(served: Served, ids: Tokens, plain: Client, allowed: float) -> Finding:
    replies = plain.generate(ids[:2], served.sampling, return_logprob=True, top_logprobs_num=3)
    pairs = zip(served.outputs, replies * 2, strict=True)
    counts, gaps = zip(*(request_kinds.first_difference(*pair) for pair in pairs), strict=True)
    ran, wanted = len({step.mode for step in served.steps} - {0}), served.steps[-1].modes
    waits = sum(step.ours for step in served.steps)
    text = (
        f"{served.accepted} of its guesses accepted, in {ran} of {wanted} kinds of step; "
        f"{sum(counts)} of {sum(map(len, served.outputs))} tokens as plain's; "
        f"{waits} host waits in specdial"
    )
    passed = max(gaps) <= allowed and served.accepted > 0 and ran == wanted and not waits
    return Finding("lookup", passed, text)


def kernel_time(device: str, requests: int = REQUESTS, tokens: int = TOKENS) -> Finding:
    """On texts in which a token's frequency falls with its rank, as in a language."""
    import torch
    from torch.utils.benchmark import Timer

    from specdial.runtime.lookup.proposer import Lookup
    from specdial.runtime.lookup.scan import Query

    lookup = Lookup((requests, tokens + 2 * WIDTH), WIDTH, VOCABULARY, torch.device(device))
    if fault := lookup.check_kernel():
        return Finding("lookup time", False, fault)
    table = lookup.texts.table
    table.copy_(VOCABULARY ** torch.rand(table.shape, device=device) - 1)
    rows, roots = torch.arange(requests, device=device), table[:, tokens].long()
    lengths, drafts = torch.full_like(rows, tokens), rows[:, None][:, :0]
    texts = lookup.texts.bookmarks, rows, lengths, roots
    query = Query(*texts, drafts, WIDTH - 1, FIRST_TRUST, tokens, VOCABULARY)
    timer = Timer("run()", globals={"run": lambda: lookup.splice(table, query)})
    text = f"{timer.timeit(20).mean * 1000:.2f} ms a step, for {requests} texts of {tokens} tokens"
    return Finding("lookup time", None, text)
