"""The limits of docs/files.md: what is beyond them is refused in a line, or else sampled."""

import json
import struct

import pytest

from specdial import cli
from specdial.control.settings import Settings, SettingsError
from specdial.files import read_prompts, text
from specdial.files.arrivals import read_arrivals
from specdial.vllm_config import source
from support import REPO

DIGITS = "9" * 5000
DEEP = "[" * 100_000 + "]" * 100_000
ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
HUGE = None  # stands for 8 GB of nothing
BENCH = "bench --prompts good.txt --model-path m"
CONFIGS = [f"{BENCH} --config", f"{BENCH} --speculative-config"]
OF_JSON = ["simulate --arrivals", "simulate --bench", "bench --report", "bench --prompts"]
OF_SHEETS = ["simulate --trace", "simulate --arrivals"]
SHEET = "timestamp,requests,input_length,output_length\n0,1,1,1\n"


def write(path, content):
    with path.open("w") as file:
        if content is HUGE:
            file.truncate(8 << 30)
        else:
            file.write(content)


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "good.txt", "Hi")

    def run(*words):
        try:
            status = cli.main(list(map(str, words)))
        except SystemExit as error:  # as argparse ends
            status = error.code
        lines = "".join(capsys.readouterr()).splitlines()
        assert status != 0
        assert max(map(len, lines)) < 400
        return "\n".join(lines)

    yield run
    for path in tmp_path.rglob("*.json*"):  # sparse, but some tools would count them in full
        path.unlink()


def cases(commands, name, content, message):
    return [pytest.param(each, name, content, message, id=f"{each} {name}") for each in commands]


@pytest.mark.parametrize(
    ("command", "name", "content", "message"),
    [
        *cases([*OF_JSON, "simulate --trace"], "huge.jsonl", HUGE, "64 MiB"),
        *cases(CONFIGS, "huge.json", HUGE, "above the limit of 128 KiB"),
        *cases(OF_JSON, "deep.json", DEEP, "nested too deep"),
        *cases(CONFIGS, "deep.yaml", "a: " + "[" * 1000 + "]" * 1000, "nested too deep"),
        *cases(CONFIGS, "aliases.yaml", ALIASES, "more than 20,000 values"),
        *cases(OF_JSON + CONFIGS, "long.json", f'{{"a": {DIGITS}}}', "digits"),
        *cases(OF_SHEETS, "long.csv", f"{SHEET}1,{DIGITS},{DIGITS},1", "line 3: expected a"),
        *cases(OF_SHEETS, "far.csv", f"{SHEET}1e15,1,1,1", "line 3: '1e15' is more than a year"),
        *cases(["bench --prompts"], "a.parquet", "PAR1", "Unpack it, or export it"),
    ],
)
def test_a_file_beyond_the_limits_is_refused(refusal, tmp_path, command, name, content, message):
    write(tmp_path / name, content)
    assert message in refusal(*command.split(), name)


@pytest.mark.parametrize("value", ["Infinity", DIGITS, DEEP], ids=["infinite", "long", "deep"])
@pytest.mark.parametrize(
    "command",
    [
        "bench --rate",
        "simulate --rate-scale",
        f"{BENCH} --speculative-config",
        f"{BENCH} --speculative-algorithm NGRAM --speculative-batch-schedule",
        f"{BENCH} --speculative-algorithm NGRAM --speculative-disable-batch-threshold",
    ],
)
def test_a_flag_beyond_the_limits_is_named(refusal, command, value):
    assert command.split()[-1] in refusal(*command.split(), value).splitlines()[-1]


@pytest.mark.parametrize("command", ["bench --report", "simulate --bench"])
def test_a_result_with_an_infinite_rate_is_refused(refusal, tmp_path, command):
    result = json.loads((REPO / "tests/support/bench-result-format-1.json").read_text())
    result["bursts"][0]["rate"] = float("inf")
    write(tmp_path / "result.json", json.dumps(result))
    assert "is not a result of `specdial bench`" in refusal(*command.split(), "result.json")


@pytest.mark.parametrize("command", ["bench --report", "simulate --bench"])
def test_a_result_with_a_wrong_value_is_refused(refusal, tmp_path, command):
    result = json.loads((REPO / "tests/support/bench-result-format-1.json").read_text())
    result["bursts"] = [
        result["bursts"][0] | {"part": "sweep", "load": load, "variant": variant}
        for load in (1, 8)
        for variant in ("plain", "always")
    ]
    result["variants"] = {"plain": "text", "always": "text"}
    write(tmp_path / "result.json", json.dumps(result))
    assert "result.json has a missing or wrong value" in refusal(*command.split(), "result.json")


def test_a_schedule_of_values_that_cannot_be_printed_is_refused():
    nested = []
    for _ in range(100_000):
        nested = [nested]
    for value in (nested, {4: 10**5000}):
        with pytest.raises(SettingsError, match="is not a batch size and a depth"):
            Settings.parse({"speculative_batch_schedule": value})


def safetensors(shape):
    header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}})
    return struct.pack("<Q", len(header)) + header.encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", HUGE, "above the limit of 64 MiB"),
        ("config.json", DEEP, "nested too deep"),
        ("config.json", {"extra": json.loads("[" * 600 + "]" * 600)}, "nested too deep"),
        ("config.json", f'{{"hidden_size": {DIGITS}}}', "too many digits"),
        ("config.json", {"architectures": ["x" * 100_000]}, "architecture"),
        ("config.json", {"torch_dtype": "x" * 100_000, "architectures": []}, "config says"),
        ("model.safetensors", safetensors([10**9] * 200_000), "at most 32 whole numbers"),
    ],
    ids=["huge", "deep", "deep inside", "long", "long name", "long note", "shape"],
)
def test_a_draft_beyond_the_limits_is_refused(do, draft, name, content, message):
    path = draft.write(do.folder) / name
    if isinstance(content, dict):
        content = json.dumps(json.loads(path.read_text()) | content)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        write(path, content)
    status, output = do.run("check", do.folder)
    path.unlink()
    assert status != 0
    assert message in output
    assert max(map(len, output.splitlines())) < 600


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"method": "ngram", "disable_by_batch_size": 8, "disable_by_batch_size": 64}'),
        ("a.yaml", "method: ngram\ndisable_by_batch_size: 8\ndisable_by_batch_size: 64"),
        ("a.txt", "{'method': 'ngram', 'disable_by_batch_size': 8, 'disable_by_batch_size': 64}"),
    ],
)
def test_a_repeated_key_of_a_config_is_named(tmp_path, caplog, name, content):
    write(tmp_path / name, content)
    assert source.read(tmp_path / name) == {"method": "ngram", "disable_by_batch_size": 64}
    assert caplog.text.count("the key 'disable_by_batch_size' is repeated") == 1


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(text, "MOST_BYTES", 16 << 10)
    monkeypatch.setattr(text, "LONGEST_LINE", 1 << 10)


PROMPTS = [f"café {number}" for number in range(10_000)]
ROWS = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(("name", "lines"), [("a.txt", PROMPTS), ("a.jsonl", ROWS)])
def test_a_large_corpus_is_sampled_from_all_over(
    tmp_path, small_limits, caplog, name, lines, encoding
):
    (tmp_path / name).write_text("\n".join(lines) + "\n", encoding=encoding)
    found = read_prompts(tmp_path / name)
    assert set(found) < set(PROMPTS)
    assert {int(prompt.split()[1]) // 1000 for prompt in found} == set(range(10))
    assert "a sample of 16 KiB is read" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_of_a_large_array_or_sheet_the_start_is_read(
    tmp_path, small_limits, caplog, name, encoding
):
    content = f"[{','.join(ROWS)}]" if name == "a.json" else "\n".join(["prompt", *PROMPTS])
    (tmp_path / name).write_text(content, encoding=encoding)
    found = read_prompts(tmp_path / name)
    assert len(found) > 300
    assert found == PROMPTS[: len(found)]
    assert "only its first 16 KiB are read" in caplog.text


def test_rows_past_the_limit_are_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(text, "MOST_ROWS", 2)
    write(tmp_path / "a.csv", SHEET + "1000,1,2,3\n2000,1,1,1")
    assert read_arrivals(tmp_path / "a.csv") == [(0, 1, 1), (1, 2, 3)]
    assert "only its first 2 rows are read" in caplog.text
