"""The whole reply is a plain server's, for every field, flag and route that the release has."""

import itertools
import re

import pytest

from support import HAS_V1, RELEASE, fields, fleet, replies, since
from support.runs import ALWAYS, Flip, control
from support.trees import INSTALLED

MODES = (ALWAYS, 0, Flip(0.5, seed=1))
FLAGS = ["--enable-return-hidden-states", "--enable-return-routed-experts"]
FLAGS += ["--enable-return-indexer-topk"] * since("0.5.12")
FLAGS += ["--enable-custom-logit-processor", "--served-model-name", "tiny"]
BLOCKS = [name for name in fleet.BLOCKS if name in fleet.OTHERS]
# The other answers are too short to repeat themselves, so lookup may guess none of their tokens.
REPEATS = (
    "/generate",
    {"logit_bias": {"20": 50}, "max_new_tokens": 30, "return_routed_experts": True},
)
WITHOUT_SPECULATION = {"enable_return_aux_hidden_states"}  # SGLang then drops the method
# Routes that manage the server or only handle text, and those of models that do not generate text.
OTHER_ROUTES = re.compile(
    r".*(weight|lora|cache|profile|_record|corpus|session|memory_occ|tokenize|count_tokens).*"
    r"|/(set_.*|.*_generation|checkpoint/.*|dumper/.*|abort_request|configure_logging|freeze_gc)"
    r"|/(slow_down|pd_role_switch|parse_function_call|separate_reasoning|api/show|.*/cancel)"
    r"|/(encode|classify|v1/(embeddings|classify|rerank|audio/transcriptions))"
)


def installed_routes():
    source = (INSTALLED / "srt/entrypoints/http_server.py").read_text()
    return set(
        re.findall(r'@app\.(?:post|api_route)\(\s*(?:os.environ.get\(.*?, )?"(/.*?)"', source)
    )


ROUTES = [path for path in fields.ROUTES if path in installed_routes()]


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    models = replies.models_with_experts(tmp_path_factory.mktemp("experts"))
    models.expected = {}
    return models


def ask(server, cases, **more):
    """In order and from an empty cache, so later requests reuse what earlier ones left."""
    server.flush_cache()
    for path, case in cases:
        try:
            yield replies.fetch(server, path, fields.body_of(path, {**case, **more}))
        except OSError as error:
            pytest.fail(f"{path} with {case!r:.300}: {error}\n{server.log[-3000:]}")


def rejected_under_speculation(worker):
    """As docs/support.md lists them."""
    if worker == "lookup":
        return set()
    masks = set() if worker in fleet.BLOCKS else {"return_sampling_mask"}
    positions = {"token_indices_to_pool", "score_extraction_token"}
    return {
        "beam_width",
        *masks,
        *positions,
        *["input_embeds", "bidir_prefix_len"] * since("1.0.1"),
    }


def assert_as_plain(
    models, worker, cases, flags=FLAGS, ours=(), environment=None, modes=MODES, wide=False, **more
):
    overlap = fleet.OTHERS[worker] if worker in fleet.OTHERS else fleet.WORKERS[worker][1]
    key = repr((overlap, cases, flags, more))
    if key not in models.expected:
        with models.start("plain-overlap" if overlap else "plain", *flags) as plain:
            models.expected[key] = list(ask(plain, cases, **more))
    expected = models.expected[key]
    faults = [
        f"a plain server refuses {path} with {case!r:.200}: {reply!r:.300}"
        for (path, case), (status, reply) in zip(cases, expected, strict=True)
        if status != 200 and not isinstance(case, fields.Unserved)
    ]
    options = {"threshold": fleet.setting(wide), "environment": environment}
    with models.start(worker, *flags, *ours, *fleet.with_lookup(worker), **options) as server:
        rank = more.get(fleet.RANK_KEY, 0)
        assert server.statuses()[rank]["dp_rank"] == rank
        for mode in modes:
            control(server, mode)
            before = server.statuses()[rank]
            for (path, case), got, right in zip(cases, ask(server, cases, **more), expected):  # noqa: B905
                if got[0] == 400 and rejected_under_speculation(worker) & set(case):
                    continue
                if found := list(itertools.islice(replies.differences(got, right), 3)):
                    faults.append(f"at {mode}, {path} with {case!r:.200}: {found}")
            after = server.statuses()[rank]
            accepted, off = (after[key] - before[key] for key in ("accepted_tokens", "plain_steps"))
            if bool(accepted) != (mode != 0) or not (off or mode == ALWAYS):
                faults.append(f"at {mode}, {accepted} drafts were accepted and {off} steps ran off")
        if server.status()["lookup"] and not server.statuses()[rank]["lookup_accepted_tokens"]:
            faults.append("no guess of lookup's was accepted")
    assert not faults, "\n".join(faults)


def cases_of(*paths):
    return [(path, case) for path in paths for case in fields.cases_of(path)]


def native_cases_with(*names):
    return [(path, case) for path, case in cases_of("/generate") if set(names) & set(case)]


@pytest.mark.parametrize("path", ROUTES)
def test_every_field_has_a_case(path):
    sent = {*fields.ROUTES[path].body, *itertools.chain(*fields.cases_of(path))}
    assert fields.fields_of(path) - sent == set(), "add each to support/fields.py"


def test_every_route_and_flag_has_a_case():
    assert {path for path in installed_routes() if not OTHER_ROUTES.fullmatch(path)} == set(ROUTES)
    files = [INSTALLED / "srt/server_args.py", *INSTALLED.glob("srt/arg_groups/fields/*.py")]
    declared = re.findall(r"^    (enable_return_\w+):", "".join(f.read_text() for f in files), re.M)
    tried = {flag[2:].replace("-", "_") for flag in FLAGS if flag.startswith("--enable-return-")}
    assert set(declared) - WITHOUT_SPECULATION == tried


def test_every_route(experts):
    versions = ["--enable-prefill-weight-versions"] * since("1.0.1")  # few methods have it
    # With transformers 5, /api/chat fails on a plain server too, until SGLang 0.5.23.
    broken = ["/api/chat"] if since("0.5.12") and not since("0.5.23") else []
    routes = [path for path in ROUTES if path not in broken]
    assert_as_plain(experts, "overlap", cases_of(*routes), FLAGS + versions, modes=MODES[2:])


@pytest.mark.full
@pytest.mark.parametrize("worker", [*fleet.MAIN, *fleet.OTHERS])
def test_every_method(experts, worker):
    """The other routes only translate, which is the same for every method."""
    assert_as_plain(experts, worker, [*cases_of("/generate"), REPEATS], wide=worker == "overlap")


@pytest.mark.full
@pytest.mark.parametrize("worker", ["overlap", *["chain"] * HAS_V1, *BLOCKS])
def test_beside_an_idle_dp_rank(experts, worker):
    """The second rank serves, since its rows are not at the start of what the ranks share."""
    flags = [*FLAGS, *fleet.attention_dp(2), "--enable-dp-lm-head"]
    fatal = native_cases_with("token_indices_to_pool")  # to a plain server under DP attention
    cases = [case for case in [*cases_of("/generate"), REPEATS] if case not in fatal]
    assert_as_plain(experts, worker, cases, flags, **{fleet.RANK_KEY: 1})


@pytest.mark.full
@pytest.mark.parametrize("worker", ["overlap", "tree", *BLOCKS])
def test_in_graphs(experts, worker):
    cases = [*native_cases_with("return_routed_experts", "return_hidden_states"), REPEATS]
    graphs = [fleet.LARGEST_GRAPH, 4, "--context-length", 128]
    assert_as_plain(experts, worker, cases, ours=graphs, environment=fleet.GRAPHS)


@pytest.mark.full
@pytest.mark.skipif(HAS_V1, reason=f"{RELEASE} has no such mode")
@pytest.mark.parametrize("worker", ["overlap", "ngram"])
def test_a_server_that_returns_only_the_last_hidden_state(experts, worker):
    """1.0.1's /generate takes no such value, but its completions do."""
    last = {"return_hidden_states": "last", "prompt": [fields.IDS, fields.IDS[::-1]]}
    cases = [{**last, "max_tokens": 1}, last, *[{"max_tokens": 60}] * 2]
    flags = ["--return-hidden-states-mode", "last"]
    assert_as_plain(experts, worker, [("/v1/completions", case) for case in cases], flags)
