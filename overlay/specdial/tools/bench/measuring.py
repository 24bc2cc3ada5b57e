"""One run of `specdial bench`, from its arguments to its report."""

import argparse
import contextlib
import math
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import cast

from specdial.errors import SpecdialError
from specdial.files import read_conversations
from specdial.files.arrivals import read_arrivals
from specdial.operating import addresses
from specdial.operating.client import cause
from specdial.tools.bench import (
    core,
    crosscheck,
    flags,
    plot,
    report,
    resume,
    schedules,
    summary,
    targets,
    variants,
    workload,
)
from specdial.tools.bench.fleet import Fleet, start_of
from specdial.tools.bench.plan import LIVE_PARTS, TAKING_PART, USUAL_PARTS, Plan
from specdial.tools.bench.progress import Steps, say
from specdial.tools.bench.records import RunSettings
from specdial.tools.bench.results import Result
from specdial.tools.bench.rounds import Rounds

START_SECONDS, WARM_SECONDS = 60, 10  # guesses for one server, until one has been timed


def _plan(args: argparse.Namespace, hover: int | None) -> Plan:
    loads = sorted(set(args.loads))
    if args.trace and args.trace[0] >= args.trace[1]:
        raise SpecdialError("--trace takes the quiet load and then a larger one, like 2 64.")
    if args.rate_scale and not args.arrivals:
        raise SpecdialError("--rate-scale needs --arrivals FILE. Add that, or use --rate.")
    schedules.check_size(
        max(args.rate or [0]) * args.arrival_seconds, "--rate or --arrival-seconds"
    )
    clients = max([*loads, *(args.trace or [])])
    schedules.check_size(clients * (args.answers or 1), "--loads, --trace or --answers")
    times = ("seconds", "trace_seconds", "arrival_seconds", "warm_up")
    same = (*times, "pairs", "answers", "tokens", "temperature")
    usual = LIVE_PARTS if args.url else USUAL_PARTS
    plan = Plan(
        parts=args.parts or ([] if args.rate or args.arrivals else list(usual)),
        loads=loads,
        trace=args.trace or [loads[0], loads[-1]],
        hover=hover,
        cold=not args.url,
        side_by_side=bool(args.side_by_side),
        ignore_eos=bool(args.ignore_eos),
        rates=sorted(set(args.rate or [])),
        rate_scales=sorted(set(args.rate_scale or [1])) if args.arrivals else [],
        **{name: getattr(args, name) for name in same},
    )
    if not plan.points():
        raise SpecdialError(
            "There is nothing to run. Add sweep to --parts; a trace needs two loads, and a hover "
            "the threshold variant."
        )
    return plan


Measure = Callable[[Rounds], None]


def _expect_starts(rounds: Rounds, servers: list[list[str]], seconds: float) -> None:
    """`servers` has the variants of each."""
    for start, number in Counter(map(start_of, servers)).items():
        guess = seconds + start.learners * rounds.plan.warm_up
        rounds.progress.planned[start] = Steps(number, guess)


def _one_server(args: argparse.Namespace) -> tuple[Plan, RunSettings, str | None, Measure]:
    names = [name for name in variants.NAMES if name in (args.variants or [])]
    if others := [name for name in names if name not in variants.LIVE]:
        raise SpecdialError(f"--url has {', '.join(variants.LIVE)}, but no {others[0]}.")
    if args.cold:
        raise SpecdialError("--cold would flush the cache of a server in use. Drop it, or --url.")
    if args.side_by_side:
        raise SpecdialError("--side-by-side starts servers of its own. Drop it, or --url.")
    if args.auto_defaults:
        raise SpecdialError("--auto-defaults starts a server of its own. Drop it, or --url.")
    options = flags.split(args.server_flags)
    tokenizer = " ".join(options.pop("--tokenizer-path", [])) or None
    if options:
        name = next(iter(options))
        raise SpecdialError(f"--url takes no server flag but --tokenizer-path. Remove {name}.")
    keys = addresses.keys(args)

    def measure(rounds: Rounds) -> None:
        loads = rounds.plan.batches
        with targets.running(args.url, keys, names, loads) as (live, own):
            largest = {target.name: target.largest for target in live}
            rounds.result.settings.update({"own": own, "variants": list(largest)})
            _expect_starts(rounds, [list(largest)], WARM_SECONDS)
            rounds.expect(largest)
            if any(target.largest < max(loads) for target in live):
                note = "The variant on is left out above --speculative-max-batch-size."
                if args.rate or args.arrivals:
                    note += " To have it under --rate or --arrivals, keep --loads within that."
                rounds.result.notes.append(note)
            rounds.prepare(live, own=False)
            rounds.progress.advance(start_of(largest), "The server is warm")
            rounds.run(live)
            _checks(rounds, live)

    return _plan(args, None), {"flags": None}, tokenizer, measure


def _own_servers(args: argparse.Namespace) -> tuple[Plan, RunSettings, str | None, Measure]:
    given = flags.parse(args.server_flags)
    names = args.variants or list(variants.STARTED)
    fixed = variants.fixed_setting(given)
    notes: list[str] = []
    plan = _plan(args, fixed.threshold if "threshold" in names else None)
    if args.auto_defaults and flags.CONFIG in given.speculation:
        raise SpecdialError(f"--auto-defaults needs SGLang's flags in place of {flags.CONFIG}.")
    if plan.side_by_side:
        core.check(given.common, args.in_turn)
    launches = variants.plan(
        given, names, plan.largest, notes, plan.side_by_side, args.auto_defaults
    )

    def measure(rounds: Rounds) -> None:
        rounds.result.notes += notes
        fleet = Fleet(launches, args.in_turn, rounds.result.notes, rounds.progress)
        every = [name for launch in launches for name in launch.variants]
        servers = [list(launch.variants) for launch in launches]
        _expect_starts(rounds, servers, START_SECONDS + WARM_SECONDS)
        rounds.expect(dict.fromkeys(every, math.inf))
        while fleet.waiting:
            with fleet.next_group(rounds.prepare) as group:
                every = [name for name in every if name not in fleet.left_out]
                rounds.result.settings["variants"] = every
                rounds.expect(dict.fromkeys(every, math.inf))
                if plan.side_by_side:
                    fleet.share_a_core()
                if group:
                    rounds.run(group, fleet.note_memory)
                    _checks(rounds, group)

    facts: RunSettings = {"flags": given.shown(), "threshold": fixed.describe()}
    return plan, {**facts, "auto_defaults": bool(args.auto_defaults)}, None, measure


def _checks(rounds: Rounds, group: list[targets.Target]) -> None:
    progress = rounds.progress
    can_check = any(target.name in TAKING_PART["cross-check"] for target in group)
    if "cross-check" in rounds.plan.parts and can_check and not progress.done["cross-check"]:
        rounds.result.cross_check = crosscheck.run(rounds, group)
        progress.advance("cross-check", "The cross-check has ended")
    ours = next((target for target in group if "specdial" in target.state), None)
    always = next((target for target in group if target.name == "always"), None)
    if "resume" in rounds.plan.parts and ours and always:
        progress.announce("Comparing accept lengths after a spell off")
        rounds.result.resume = resume.run(rounds.prompts, ours, always, rounds.plan.tokens)
        progress.advance("resume", "The comparison has ended")


@contextlib.contextmanager
def _ending_like_ctrl_c() -> Iterator[None]:
    """So that a closed terminal also keeps the result, and puts a server's setting back."""
    numbers = (signal.SIGTERM, signal.SIGHUP)
    before = {n: signal.getsignal(n) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    for number in before:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _show(result: Result, picture: Path | None) -> None:
    print(report.text(result))
    if picture:
        print(plot.draw(result, picture))


def run(args: argparse.Namespace) -> int:
    if args.plot:
        plot.check(args.plot)
    if args.report:
        result = Result.read(args.report)
        result.summary = summary.summarise(result)
        _show(result, args.plot)
        return 0
    if not args.prompts:
        raise SpecdialError("Give --prompts FILE: text like your traffic's, one prompt a line.")
    texts = workload.sample([read_conversations(path) for path in args.prompts], args.sample)
    arrivals = read_arrivals(args.arrivals) if args.arrivals else []
    plan, facts, tokenizer, measure = (_one_server if args.url else _own_servers)(args)
    out = args.out or Path(time.strftime("specdial-bench-%Y%m%d-%H%M%S.json"))
    files = [path.name for path in args.prompts]
    planned = cast(RunSettings, asdict(plan))
    result = Result({**planned, **facts, "prompt_files": files, "prompts": len(texts)})
    result.settings["whole_answers"] = True
    if args.arrivals:
        result.settings["arrivals_file"] = args.arrivals.name
    rounds = Rounds(plan, texts, tokenizer, result, arrivals)
    result.claim(out)
    started = time.monotonic()
    try:
        picture = args.plot or out.with_name(f"{out.name.removesuffix('.json')}.png")
        plot.check(picture)
        with _ending_like_ctrl_c(), rounds.progress.shown():
            measure(rounds)
        result.complete = True
    except OSError as error:
        raise SpecdialError(
            f"The run stopped: {cause(error)}. Check the server and the disk."
        ) from None
    finally:
        if result.bursts or result.timelines:
            result.seconds = round(time.monotonic() - started, 1)
            result.summary = summary.summarise(result)
            result.save()
            say("")
            _show(result, picture)
            print(f"The result is in {out}.")
        else:
            out.unlink(missing_ok=True)
    return 0
