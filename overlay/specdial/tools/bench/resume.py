"""Whether a draft that was off guesses as well as one that never was. Nothing here is timed."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from specdial.control.settings import Settings
from specdial.operating.client import greedy
from specdial.tools.bench import variants
from specdial.tools.bench.records import Resume
from specdial.tools.bench.targets import Target
from specdial.tools.bench.traffic import accepted

REQUESTS = 24
OFF_STEPS = 8  # before speculation resumes
LEAST_AFTER = 16  # tokens that each request generates after that


def _length(replies: list[dict[str, Any]]) -> float | None:
    verifies = sum(reply["meta_info"].get("spec_verify_ct", 0) for reply in replies)
    drafts = sum(accepted(reply["meta_info"]) for reply in replies)
    return round(1 + drafts / verifies, 4) if verifies else None


def run(prompts: list[list[int]], ours: Target, always: Target, tokens: int) -> Resume:
    reach = ours.state.get("speculative_max_batch_size") or REQUESTS
    prompts = prompts[: int(min(REQUESTS, reach, ours.capacity, always.capacity))]
    after = max(tokens // 3, LEAST_AFTER)  # on a GPU, many steps pass before a change lands
    total = OFF_STEPS + after
    ours.admin.set(**variants.live(Settings(0)))
    ours.admin.flush_cache()
    before = ours.counters()["plain_steps"]
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(ours.client.generate, prompts, greedy(total))
        while not answers.done() and ours.counters()["plain_steps"] - before < OFF_STEPS - 2:
            time.sleep(0.005)
        ours.admin.set(**variants.live(Settings(len(prompts))))
        resumed = answers.result()
    # Always on takes up each answer where ours resumed, so that their steps line up.
    off = min(ours.counters()["plain_steps"] - before, total - 1)
    begun = [p + reply["output_ids"][:off] for p, reply in zip(prompts, resumed, strict=True)]
    continued = always.client.generate(begun, greedy(total - off))
    # The prompts are in our cache now, and went there while off.
    cached = [target.client.generate(prompts, greedy(after)) for target in (ours, always)]
    return {
        "requests": len(prompts),
        "after_resume": [_length(resumed), _length(continued)],
        "on_cached_prefix": list(map(_length, cached)),
    }
