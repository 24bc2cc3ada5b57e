"""Serves a real model, ramps the load from 1 request to 16 and back, and shows the switching."""

import contextlib
import importlib.metadata
import signal
import sys
import threading
import time
from typing import Any

from packaging.version import Version

from specdial import tables
from specdial.errors import SpecdialError
from specdial.operating.client import Client, greedy
from specdial.tables import Column
from specdial_dev import smol
from specdial_dev.prompts import encode_chats

THRESHOLD = 8
LONG_ANSWER = 190  # tokens, enough to outlast the crowd
SHORT_ANSWER = 30
EDITED_ANSWER = 48
CROWD_ARRIVES_AT = 70  # tokens into the long answer
COLUMNS = [
    Column("time", width=6),
    Column("load"),
    Column("", "left", 16),  # a mark for each request
    Column("mode", "left", 11),
    Column("accept length"),
    Column("tok/s"),
]
QUESTION = (
    "A bakery makes 24 trays of rolls each morning, with 12 rolls on each tray. It sells 150 "
    "rolls before noon and 90 after noon. How many rolls are left? Explain every step."
)
EDIT = """```python
def total_price(items, tax_rate):
    subtotal = sum(item.price * item.count for item in items)
    return round(subtotal * (1 + tax_rate), 2)
```

Rename the function to `cost`, and change nothing else. Reply with the whole function."""
CROWD = [
    f"{name} has {3 + n} bags with {4 + 2 * n} {things} in each. How many {things} is that?"
    for n, (name, things) in enumerate(
        (name, things)
        for name in ("Ada", "Ben", "Chen", "Dara", "Eli")
        for things in ("apples", "marbles", "stamps")
    )
]


class Answer(threading.Thread):
    """One streamed request."""

    def __init__(self, client: Client, prompt: list[int], length: int) -> None:
        super().__init__(daemon=True)
        self.client = client
        self.prompt = prompt
        self.length = length
        self.text = ""
        self.count = 0
        self.start()

    def run(self) -> None:
        body = {"input_ids": self.prompt, "sampling_params": greedy(self.length)}
        with contextlib.suppress(OSError):  # a short count reports it
            for chunk in self.client.stream(body):
                self.text = chunk["text"]
                self.count = chunk["meta_info"]["completion_tokens"]


def row(elapsed: float, now: dict[str, Any], before: dict[str, Any], rate: float) -> str:
    verified = now["verified_requests"] - before["verified_requests"]
    accepted = now["accepted_tokens"] - before["accepted_tokens"]
    length = f"{1 + accepted / verified:.2f}" if verified and now["speculating"] else "-"
    mode = "speculating" if now["speculating"] else "plain"
    load = now["requests"]
    cells = [f"{elapsed:.1f}s", load, "#" * load, mode, length, f"{rate:.0f}"]
    return tables.row(COLUMNS, cells)


def ramp(client: Client, prompts: list[list[int]]) -> list[Answer]:
    print(f"\n{tables.header(COLUMNS)}", flush=True)
    before = client.status()
    started = time.monotonic()
    answers = [Answer(client, prompts[0], LONG_ANSWER)]
    shown_at = started
    shown_tokens = 0
    while any(answer.is_alive() for answer in answers):
        time.sleep(0.05)
        if len(answers) == 1 and answers[0].count >= CROWD_ARRIVES_AT:
            answers += [Answer(client, prompt, SHORT_ANSWER) for prompt in prompts[1:]]
        if time.monotonic() - shown_at >= 1:
            status = client.status()
            now = time.monotonic()
            tokens = sum(answer.count for answer in answers)
            rate = (tokens - shown_tokens) / (now - shown_at)
            print(row(now - started, status, before, rate), flush=True)
            before = status
            shown_at = now
            shown_tokens = tokens
    if any(answer.count < answer.length for answer in answers):
        raise SpecdialError("The server stopped answering.")
    return answers


def edit(client: Client, prompt: list[int]) -> Answer:
    before = client.status()
    answer = Answer(client, prompt, EDITED_ANSWER)
    answer.join()
    after = client.status()
    counters = ("speculative_steps", "accepted_tokens", "lookup_accepted_tokens")
    steps, accepted, looked_up = (after[name] - before[name] for name in counters)
    print(f"\nA code edit repeats its prompt, so lookup can guess from that:\n\n{answer.text}")
    print(
        f"\nIts {answer.count} tokens took {steps} steps. "
        f"Lookup proposed {looked_up} of the {accepted} guesses that were accepted."
    )
    return answer


def demo() -> int:
    print(f"Serving {smol.TARGET} on the CPU, and a plain server to compare with.")
    *prompts, code = encode_chats(smol.tokenizer(), [QUESTION, *CROWD, EDIT])
    flags = ["--speculative-disable-batch-threshold", THRESHOLD]
    if Version(importlib.metadata.version("sglang")) >= Version("1.0.1"):
        flags += ["--speculative-lookup", "on"]
    print("Starting with", *flags, "...", flush=True)
    with smol.serve(*smol.CHAIN, *flags) as server, smol.serve() as plain:
        server.wait()
        plain.wait()
        print(next(line for line in server.log.splitlines() if "specdial: attached" in line))
        answers = ramp(server, prompts)
        status = server.status()
        print(
            "\n{switches} switches, {speculative_steps} speculative steps and {plain_steps} plain "
            "ones.\nThe fill wrote the draft's KV for {filled_tokens} tokens.".format(**status)
        )
        print(f"\nThe first answer began before the rush and ended after it:\n\n{answers[0].text}")
        if status["lookup"]:
            prompts.append(code)
            answers.append(edit(server, code))
        print("\nComparing with plain decoding ...", flush=True)
        expected = plain.generate(prompts, [greedy(answer.length) for answer in answers])
    same = sum(a.text == b["text"] for a, b in zip(answers, expected, strict=True))
    print(f"{same} of {len(prompts)} answers are identical to plain decoding's.")
    return 0 if same == len(prompts) and status["switches"] >= 2 else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(demo())
    except SpecdialError as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        print("\nStopped, and so are the servers.", file=sys.stderr)
        sys.exit(130)
