"""A profile that is fitted to a result of `specdial bench`."""

from pathlib import Path

from specdial.catalog import methods
from specdial.errors import SpecdialError
from specdial.tools.bench.results import Result
from specdial.tools.simulation.profiles import Profile, Table


def read_table(path: Path) -> Table:
    try:
        from specdial.tools.bench import summary
    except ImportError as error:
        raise SpecdialError(f"--bench needs {error.name}. Install specdial[bench].") from None
    result = Result.read(path)
    plain, gains, on = {}, {}, []
    for (part, requests), point in sorted(summary.points(result).items()):
        never, always = summary.fixed_modes(point)
        if part == "sweep" and never and always:
            load = int(requests)
            plain[load] = summary.decode_rate(point[never])
            gains[load] = summary.decode_rate(point[always]) / plain[load]
            on += point[always]
    verifies = sum(burst["verifies"] for burst in on)
    if len(gains) < 2 or not verifies:
        raise SpecdialError(
            f"{path} needs a sweep of two loads or more, with plain and always (or off and on)."
        )
    facts = result.variants.get(on[0]["variant"], {})
    if facts.get("algorithm") == methods.LOOKUP_ALONE:
        raise SpecdialError(f"{path} is of a server with no draft, which simulate cannot model.")
    tokens = max(facts.get("num_draft_tokens") or 0, 2)
    method = methods.find(facts.get("algorithm")) or methods.named("EAGLE")
    depth, _, topk = method.shape(facts.get("num_steps"), tokens, facts.get("eagle_topk"))
    shape = Profile(
        path.stem,
        *(0, 0, 0, 0, 0),
        depth=depth or tokens - 1,
        tokens=tokens,
        topk=topk or 1,
        largest_batch=max(gains),
        measured_depths=True,
        drafts_a_block=method.drafts_a_block,
    )
    return Table(shape, 1 + sum(burst["accepted"] for burst in on) / verifies, gains, plain)
