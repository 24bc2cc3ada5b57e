"""The ways to ask for lookup, and the launches that cannot have it."""

import pytest

from support import fleet, limits

LOOKUP, SUFFIX = "--speculative-lookup", ["--speculative-config", '{"method": "suffix"}']
AUTO = ["--speculative-disable-batch-threshold", "auto"]
has_lookup = pytest.mark.skipif(not fleet.LOOKUP, reason="lookup needs 1.0.1")


def resolved(tiny, worker, *more, threshold=None):
    return limits.after_launch(limits.lookup_of, [*tiny.flags(worker, threshold)[0], *more])


def refusal(tiny, worker, *more, threshold=None):
    (reason,) = tiny.doctor(worker, *more, threshold=threshold)["refused"]
    return reason


def test_every_release_takes_off_with_or_without_a_setting(tiny):
    assert tiny.doctor("chain", LOOKUP, "off", threshold=None)["ok"]
    assert resolved(tiny, "chain", LOOKUP, "off", *AUTO) == (False, "EAGLE3", 4)


@pytest.mark.skipif(bool(fleet.LOOKUP), reason="this release has lookup")
@pytest.mark.parametrize(
    ("worker", "flags", "words"),
    [
        ("chain", [LOOKUP, "on", *AUTO], f"{LOOKUP} on and vLLM's method suffix need lookup"),
        ("plain", SUFFIX, f"{LOOKUP} on and vLLM's method suffix need lookup"),
        ("plain", AUTO, "has no speculation to control"),
    ],
    ids=["on", "suffix", "no method"],
)
def test_an_earlier_release_refuses_it_by_name(tiny, worker, flags, words):
    reason = refusal(tiny, worker, *flags)
    assert words in reason
    assert "SGLang 1.0.1" in reason


@has_lookup
@pytest.mark.full
@pytest.mark.parametrize(
    ("worker", "flags", "expected"),
    [
        ("chain", AUTO, (True, "EAGLE3", 16)),
        ("chain", [AUTO[0], 4], (False, "EAGLE3", 4)),
        ("chain", [AUTO[0], 4, LOOKUP, "ON"], (True, "EAGLE3", 4)),
        ("chain", [*AUTO, "--kv-canary", "log"], (True, "EAGLE3", 4)),
        ("tree", AUTO, (False, "EAGLE3", 8)),
        ("plain", AUTO, (True, "LOOKUP", 16)),
        ("plain", [AUTO[0], 4], (True, "LOOKUP", 9)),
        ("plain", [*SUFFIX, AUTO[0], 4], (True, "LOOKUP", 9)),
    ],
    ids=str,
)
def test_whether_a_launch_looks_up_and_how_wide(tiny, worker, flags, expected):
    assert resolved(tiny, worker, *flags) == expected


@has_lookup
@pytest.mark.parametrize(("word", "looks_up"), [("on", True), ("off", False)])
@pytest.mark.full
def test_yaml_reads_the_words_as_true_and_false(tiny, tmp_path, word, looks_up):
    config = tmp_path / "server.yaml"
    config.write_text(f"speculative-lookup: {word}\n")
    assert resolved(tiny, "chain", "--config", config, *AUTO)[0] == looks_up


@has_lookup
@pytest.mark.parametrize(
    ("worker", "flags", "words"),
    [
        ("chain", [LOOKUP, "maybe", *AUTO], "must be on or off, not 'maybe'"),
        ("chain", [LOOKUP, "on"], f"{LOOKUP} on needs {AUTO[0]} auto"),
        ("tree", [LOOKUP, "on", *AUTO], "lookup needs a chain of guesses"),
        ("plain", ["--is-embedding", *AUTO], "by lookup, but this model generates no text. Remove"),
        (
            "plain",
            [
                "--disaggregation-mode",
                "decode",
                "--disaggregation-decode-enable-radix-cache",
                *AUTO,
            ],
            "by lookup, but that runs in SGLang's speculation for NGRAM, which refuses this launch",
        ),
    ],
    ids=["value", "no setting", "tree", "embedding", "SGLang's own"],
)
def test_a_refusal_says_why(tiny, worker, flags, words):
    assert words in refusal(tiny, worker, *flags)
