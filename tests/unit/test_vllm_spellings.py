"""vLLM's other ways to write --speculative-config on a command line."""

import json
import re
import shlex

import pytest

from specdial.errors import SpecdialError
from specdial.patching.series import shipped
from specdial.tools.bench import flags
from specdial.tools.gpucheck.plan import Flags
from specdial.vllm_config.spellings import FLAG, SYNONYMS, gathered

MTP = {"method": "mtp", "num_speculative_tokens": "1"}
LINES = [
    "--speculative-config.method mtp --speculative-config.num_speculative_tokens 1",
    "--speculative_config.method=mtp --speculative-config.num-speculative-tokens=1",
    "-sc.method mtp -sc.num_speculative_tokens 1",
    "--spec-method mtp --spec_tokens=1",
    f"-sc '{json.dumps(MTP)}'",
    f"--speculative_config='{json.dumps(MTP)}'",
    """--spec-tokens 1 -sc '{"method": "mtp", "num-speculative-tokens": 7}'""",
]


def config_of(line):
    *others, flag, config = gathered(shlex.split(f"--model-path M {line} --tp-size 2"))
    assert (others, flag) == (["--model-path", "M", "--tp-size", "2"], FLAG)
    return json.loads(config)


@pytest.mark.parametrize("line", LINES)
def test_every_spelling_means_the_same_to_the_server_and_the_commands(line):
    assert config_of(line) == MTP
    words = shlex.split(f"--model-path M {line}")
    assert json.loads(Flags(words).value(FLAG)) == MTP
    assert flags.parse(words) == flags.parse(["--model-path", "M", FLAG, json.dumps(MTP)])


def test_a_value_keeps_its_kind():
    line = (
        "--spec-model [ngram] -sc.revision 0123 -sc.enforce_eager True -sc.quantization None "
        "-sc.num_speculative_tokens_per_batch_size [[1,8,2]] -sc.draft-load-config.load-format pt"
    )
    assert config_of(line) == {
        "model": "[ngram]",
        "revision": "0123",
        "enforce_eager": True,
        "quantization": None,
        "num_speculative_tokens_per_batch_size": [[1, 8, 2]],
        "draft_load_config": {"load_format": "pt"},
    }


def test_other_words_stay_as_they_are():
    words = ["--model-path", "my_model.v2", "--served-model-name=-sc", "--speculative-num-steps"]
    assert gathered(words) == words


def test_bench_lays_a_single_key_over_a_config_file(tmp_path):
    (path := tmp_path / "server.yaml").write_text(
        "model-path: M\nspeculative-config:\n  method: mtp\n  num_speculative_tokens: 7\n"
    )
    given = flags.parse(["--config", str(path), "--spec-tokens", "1"])
    assert given == flags.parse(["--model-path", "M", FLAG, json.dumps(MTP)])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--spec-method"], "--spec-method has no value"),
        (["-sc.method", "--tp-size", "2"], "-sc.method has no value"),
        (["-sc.model", "a", "-sc.model.b", "c"], "model is given both a value and keys"),
        (["-sc" + ".a" * 50_000, "1"], "nested"),
        (["-sc.a", "[" * 50_000 + "]" * 50_000], "nested"),
    ],
)
def test_a_refusal_names_the_cause(words, message):
    with pytest.raises(SpecdialError, match=re.escape(message)):
        gathered(words)


def test_every_releases_patch_looks_for_every_spelling():
    for series in shipped():
        patch = series.patches["flags.patch"]
        (line,) = re.findall(r"vllm_spellings = (.*)", patch)
        assert set(re.findall(r'"(.*?)"', line)) == {FLAG, *SYNONYMS}
