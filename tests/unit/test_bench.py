"""What `specdial bench` makes of its arguments: the servers it would start, and its errors."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from specdial import cli
from specdial.catalog import methods
from specdial.control.settings import Settings
from specdial.errors import SpecdialError
from specdial.tools.bench import crosscheck, flags, variants
from specdial.tools.bench.workload import sample
from support import RELEASE

ROOT = Path(__file__).parents[2]
EAGLE = ["--model-path", "M", "--speculative-algo", "EAGLE3", "--speculative-num-steps=5"]


def launches(arguments, names, notes=None):
    planned = variants.plan(flags.parse(arguments), names, 64, [] if notes is None else notes)
    return {name: launch for launch in planned for name in launch.variants}


def test_plain_has_no_speculative_flag_wherever_it_came_from(tmp_path):
    (tmp_path / "spec.json").write_text(
        '{"method": "ngram", "num_speculative_tokens": 2, "disable_by_batch_size": 5}'
    )
    (tmp_path / "a.yaml").write_text(
        f"\ufeffmodel-path: M\r\n\r\nspeculative_config: {tmp_path}/spec.json\r\ntp-size: 2\r\n"
        "port: 1\r\ntrust-remote-code: true\r\nenable-metrics: false\r\n"
    )
    made = launches(["--config", f"{tmp_path}/a.yaml", "--tp-size", "4"], variants.STARTED)
    assert " ".join(made["plain"].flags) == (
        "--max-running-requests 64 --model-path M --tp-size 4 --trust-remote-code --sleep-on-idle"
    )
    assert json.loads(made["always"].flags[-1]) == {"method": "ngram", "num_speculative_tokens": 2}
    assert made["threshold"].variants["threshold"] == variants.live(Settings(4))


def test_a_number_in_yaml_is_a_schedule_only_if_it_was_typed_as_one(tmp_path):
    config = tmp_path / "a.yaml"
    config.write_text("speculative_batch_schedule: 1:4")
    assert flags.parse([*EAGLE, "--config", str(config)]).control.schedule == ((1, 4),)
    config.write_text("speculative_batch_schedule: 64")
    with pytest.raises(SpecdialError, match="'64' is not a batch size and a depth"):
        flags.parse([*EAGLE, "--config", str(config)])


def test_the_switching_variants_share_a_server_unless_one_would_be_changed():
    made = launches(EAGLE, ["auto", "off", "on", "threshold"])
    assert made["off"] is made["on"] is made["threshold"]
    assert made["on"].flags[-2:] == ["--speculative-max-batch-size", "64"]
    assert made["auto"].flags[-1] == "auto"  # with no ceiling, as an operator would start it
    made = launches([*EAGLE, "--speculative-batch-schedule", "4:4"], ["auto", "threshold"])
    assert made["threshold"].flags[-2:] == ["--speculative-batch-schedule", "4:4"]
    assert "--speculative-batch-schedule" not in made["auto"].flags


@pytest.mark.parametrize("value", ["on", "off"])
def test_only_the_variants_that_switch_get_the_lookup_flag(tmp_path, value):
    (tmp_path / "a.yaml").write_text(f"speculative-lookup: {value}")
    for given in (["--speculative-lookup", value], ["--config", f"{tmp_path}/a.yaml"]):
        made = launches([*EAGLE, *given], variants.NAMES)
        lines = {name: " ".join(launch.flags) for name, launch in made.items()}
        ours = {name for name, line in lines.items() if f"--speculative-lookup {value}" in line}
        assert ours == {"auto", "threshold", "off", "on"}
        assert not any("lookup" in lines[name] for name in lines.keys() - ours)


def test_a_threshold_does_not_get_lookup_from_sharing_autos_server():
    def servers(*more):
        return len(variants.plan(flags.parse([*EAGLE, *more]), ["auto", "threshold"], 8, []))

    assert (servers(), servers("--speculative-lookup", "on")) == (2, 1)


@pytest.mark.parametrize("given", [[], [flags.CONFIG, '{"method": "suffix"}']])
def test_a_launch_with_no_draft_compares_plain_with_lookup_alone(given):
    notes = []
    made = launches(["--model-path", "M", *given], variants.STARTED, notes)
    assert made.keys() == {"plain", "control", "auto", "threshold", "on"}
    assert "speculative" not in " ".join(made["plain"].flags)
    assert made["on"].variants["on"] == variants.live(Settings(64))
    assert "stands in for always" in notes[0]


def test_auto_can_pick_its_own_shape_beside_variants_that_keep_the_given_one():
    planned = variants.plan(flags.parse(EAGLE), ["auto", "off", "always"], 8, [], False, True)
    shaped = {name: flags.STEPS in each.flags for each in planned for name in each.variants}
    assert shaped == {"auto": False, "off": True, "always": True}


def test_a_method_that_drafts_in_one_go_takes_its_depth_from_its_draft_tokens():
    for method in methods.BUILT_IN:
        given = [*EAGLE, flags.ALGORITHM, method.algorithm, flags.DRAFT_TOKENS, "8"]
        assert flags.parse(given).depth == (5 if method.drafts_in_steps else 7)


def test_help_needs_no_extra_and_a_run_names_them():
    code = (
        "import sys; from specdial import cli;"
        "sys.modules.update(dict.fromkeys(['psutil', 'scipy', 'matplotlib', 'transformers']));"
        "assert cli.main(['bench']) == 1; cli.main(['bench', '--help'])"
    )
    command = [sys.executable, "-c", code]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=ROOT / "overlay", check=True)
    assert "--arrivals FILE" in ran.stdout
    assert "needs psutil, scipy, transformers. Install specdial[bench]" in ran.stderr


@pytest.mark.parametrize(
    "rate", ["Infinity", "nan", "0", "-1", pytest.param("9" * 5000, id="long")]
)
def test_a_rate_must_be_a_usable_number(rate, capsys):
    with pytest.raises(SystemExit):
        cli.main(["bench", "--rate", rate])
    last = capsys.readouterr().err.splitlines()[-1]
    assert "--rate: expected a number from 0.001" in last
    assert len(last) < 200


def test_side_by_side_every_variant_has_a_server_of_its_own():
    planned = variants.plan(flags.parse(EAGLE), ["auto", "off"], 64, [], apart=True)
    assert [(each.variants, each.flags[-1]) for each in planned] == [
        ({"auto": None}, "auto"),
        ({"off": None}, "0"),
    ]


@pytest.mark.parametrize(
    ("arguments", "threads"),
    [
        (EAGLE, "1"),
        ([*EAGLE, "--device", "cpu", "--in-turn"], "1"),
        ([*EAGLE, "--device", "cpu", "--tp", "2"], "1"),
        ([*EAGLE, "--device", "cpu"], "4"),
        (["--url", "127.0.0.1:1"], "1"),
    ],
)
def test_side_by_side_is_refused_where_it_cannot_work(
    arguments, threads, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    (tmp_path / "p.txt").write_text("Hello")
    assert cli.main(["bench", "--prompts", f"{tmp_path}/p.txt", "--side-by-side", *arguments]) == 1
    assert "--side-by-side" in capsys.readouterr().err


def test_adaptive_copies_the_threshold_or_is_left_out_with_a_note():
    names, notes = ["plain", "adaptive-zero"], []
    assert list(launches([*EAGLE[:3], "NGRAM"], names, notes)) == ["plain"]
    assert notes[0].startswith("adaptive-zero is left out")
    launch = launches(EAGLE, names).get("adaptive-zero")
    assert (launch is None) == (RELEASE == "0.5.9")
    if launch:
        config = json.loads(launch.files["--speculative-adaptive-config"])
        assert config == {"1": {"candidate_steps": [5]}, "9": {"candidate_steps": [0]}}


@pytest.mark.parametrize(
    ("algorithm", "speculation"),
    [
        ("DFLASH", [flags.ALGORITHM, "DFLASH", "--speculative-dflash-block-size", "16"]),
        ("DSPARK", [flags.ALGORITHM, "DSPARK", "--speculative-dspark-sps-table-path", "T"]),
        ("FROZEN_KV_MTP", [flags.ALGORITHM, "FROZEN_KV_MTP", flags.STEPS, "3"]),
        ("DFLASH", [flags.CONFIG, '{"method": "dflash", "model": "D"}']),
        ("DSPARK", [flags.CONFIG, '{"method": "dspark", "model": "D"}']),
    ],
)
def test_a_method_without_an_adaptive_mode_has_the_other_variants(algorithm, speculation):
    notes = []
    made = launches(["--model-path", "M", *speculation], variants.NAMES, notes)
    plain = ["--max-running-requests", "64", "--model-path", "M", "--sleep-on-idle"]
    assert made.pop("plain").flags == made.pop("control").flags == plain
    stock = made.pop("always").flags
    assert stock == [*plain, *speculation]
    assert made.keys() == {"auto", "threshold", "off", "on"}
    for launch in made.values():
        assert launch.flags[: len(stock) + 1] == [*stock, "--speculative-disable-batch-threshold"]
    assert [note.split()[0] for note in notes] == ["adaptive", "adaptive-zero"]
    if RELEASE != "0.5.9":  # which has no adaptive mode at all
        assert all(note.endswith(f"does not cover {algorithm}.") for note in notes)


def test_the_load_generator_is_not_a_deprecated_alias():
    package = Path(importlib.util.find_spec("sglang").origin).parent
    source = package.parent / f"{crosscheck._generator().replace('.', '/')}.py"
    assert "deprecated" not in source.read_text()[:500].lower()


def test_secrets_are_not_shown():
    secret = ["--api-key=hush", "--ssl-keyfile-password", "hush", "--otlp", "https://a:hush@b"]
    shown = flags.parse([*EAGLE, *secret, "--max-total-tokens", "99"]).shown()
    assert "hush" not in shown
    assert "--max-total-tokens 99" in shown


def test_prompt_files_take_turns():
    drawn = sample([[f"a{n}" for n in range(9)], ["b0", "b1"]], 6)
    assert "".join(prompt[0] for prompt in drawn) == "ababaa"
    assert len(set(drawn)) == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model-path", "M", "--speculative-lookup", "off"], "no speculation to compare"),
        (["--model-path", "M", flags.DRAFT, "D"], "no speculation to compare"),
        (EAGLE[2:], "--model-path"),
        ([*EAGLE, "--speculative-disable-batch-threshold", "-1"], "whole number"),
        ([*EAGLE, "--trace", "8", "2"], "quiet load and then a larger"),
        ([*EAGLE, "--config", "missing.yaml"], "Cannot read missing.yaml"),
        ([*EAGLE, "--out", "p.txt"], "p.txt exists"),
        ([*EAGLE, "--parts", "hover", "--variants", "plain"], "nothing to run"),
        (["--url", "ftp://127.0.0.1"], "must look like"),
        (["--url", "127.0.0.1", "--variants", "plain"], "but no plain"),
        (["--url", "127.0.0.1", "--cold"], "server in use"),
        (["--url", "127.0.0.1", "--auto-defaults"], "a server of its own"),
        ([*EAGLE, "--rate-scale", "2"], "needs --arrivals"),
        ([*EAGLE, "--rate", "900000"], "Lower --rate or --arrival-seconds"),
        ([*EAGLE, "--answers", "900000"], "Lower --loads, --trace or --answers"),
        ([*EAGLE, "--arrivals", "missing.csv"], "Cannot read missing.csv"),
        (["--report", "p.txt"], "not a result"),
        (["--report", "new.json"], "has format 3"),
    ],
)
def test_bad_input_is_named_and_leaves_no_file(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    files = {"p.txt": "A prompt", "new.json": '{"format": 3}'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cli.main(["bench", "--prompts", "p.txt", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
