"""A server's command line, as an operator pastes it."""

import shlex

import pytest

from specdial.errors import SpecdialError
from specdial.tools.doctor import launch_line, model_names

FLAGS = ["--model-path", "m", "--tp", "2"]


@pytest.mark.parametrize(
    ("line", "variables"),
    [
        ("--model-path m --tp 2", {}),
        ("python -m sglang.launch_server --model-path m --tp 2", {}),
        ("-m sglang.launch_server --model-path m --tp 2", {}),
        (
            "A=1 B='x y' /e/python3 -u -m sglang.launch_server --model-path m --tp 2",
            {"A": "1", "B": "x y"},
        ),
        ("docker run --gpus all -e A=1 image sglang serve --model-path m --tp 2", {"A": "1"}),
        ("uv run .venv/bin/sglang serve m --tp 2", {}),
        ("'sglang serve m \\\n  --tp 2'", {}),
        ("'--model-path m --tp 2'", {}),
    ],
)
def test_the_launcher_is_taken_away(line, variables):
    assert launch_line.split(shlex.split(line)) == (FLAGS, variables)


def test_a_release_that_wants_a_flag_for_the_model_is_left_to_say_so():
    assert launch_line.split(["sglang", "serve", "m"], model_may_lead=False).flags == ["m"]


def test_one_flag_with_spaces_in_its_value_stays_whole():
    assert launch_line.split(["--model-path=my model"]).flags == ["--model-path=my model"]


@pytest.mark.parametrize(
    ("words", "reason"),
    [(["vllm", "serve", "m"], "'vllm' is no server flag"), (["sglang serve 'm"], "its quotes")],
)
def test_another_command_is_refused(words, reason):
    with pytest.raises(SpecdialError, match=reason):
        launch_line.split(words)


def test_flags_win_over_the_config_file_in_any_spelling(tmp_path):
    (path := tmp_path / "server.yaml").write_text("model-path: old\ndevice: cpu\n")
    flags = ["--config", str(path), "--model=new", "--speculative-algo", "NEXTN", "--enable-lora"]
    assert launch_line.given(flags) == {
        "config": str(path),
        "device": "cpu",
        "model_path": "new",
        "speculative_algorithm": "NEXTN",
        "enable_lora": True,
    }


@pytest.mark.parametrize("name", ["s3://bucket/a/b", "org/repo/file.gguf", "org/repo:Q4", "dummy"])
def test_other_stores_are_left_to_sglang(name):
    assert model_names.problems({"model_path": name}) == {}
