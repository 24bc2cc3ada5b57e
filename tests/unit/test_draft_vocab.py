"""specdial draft vocab, and the warning about a draft that is hardly ever right."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file

from specdial import cli
from specdial.control.acceptance import FIRST_WINDOW, LATER_WINDOW, AcceptanceWatch
from specdial.tools.gpucheck import tiny
from specdial_dev import smol
from support.dialects import Checkpoint

ENGLISH = "She has 12 apples and gives 5 of them to her friend, so she has 7 apples left.\n"
CHINESE = "她有十二个苹果。给了朋友五个。所以她还剩下七个苹果。\n"
A, B, C, NEWLINE = 13, 14, 15, 98  # in the tiny tokenizer, whose draft lacks C


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny.write_target(tmp_path_factory.mktemp("target"))


@pytest.fixture
def vocab(tmp_path, capsys, target):
    def run(content, *flags, name="text.txt", target=target):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status = cli.main(
            list(map(str, ["draft", "vocab", tmp_path / name, "--target", target, *flags]))
        )
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) if "--json" in flags else output.out

    return run


def test_coverage_counts_each_miss(vocab, tmp_path):
    report = vocab("aaaabcc", "--json", "--draft", tiny.write_draft(tmp_path / "draft"))
    assert (report["format"], report["tokens"], report["distinct"]) == (1, 8, 4)
    misses = [{"id": C, "token": "'c'", "count": 2}]
    assert report["draft"] == {"size": 120, "coverage": 0.75, "misses": misses}


def test_an_english_draft_on_chinese_text_is_obvious(vocab):
    english, chinese = (
        vocab(text, "--draft", smol.DRAFT, target=smol.TARGET) for text in (ENGLISH, CHINESE)
    )
    assert "cover 100.0%" in english
    assert "That is poor" in chinese
    assert "'。'" in chinese
    assert any(f"part of {character!r}" in chinese for character in CHINESE)


def test_built_tables_keep_the_most_frequent_tokens_and_the_end(vocab, tmp_path):
    vocab("ccccaaab", "--size", 3, "--out", tmp_path / "v.safetensors")
    tables, kept = load_file(tmp_path / "v.safetensors"), [tiny.EOS, A, C]
    assert (tables["d2t"] + torch.arange(3)).tolist() == kept
    assert tables["t2d"].tolist() == [token in kept for token in range(tiny.VOCABULARY)]
    assert "already exists" in vocab("b", "--out", tmp_path / "v.safetensors")


def test_convert_cuts_a_head_down_to_the_tables(vocab, target, tmp_path, capsys):
    draft = Checkpoint(tiny.write_draft(tmp_path / "draft"), target)

    def convert(text):
        vocab(text, "--size", 4, "--out", tmp_path / f"{text}.safetensors")
        words = [
            tmp_path / "draft",
            tmp_path / text,
            "--target",
            target,
            "--vocab",
            tmp_path / f"{text}.safetensors",
        ]
        return cli.main(["draft", "convert", *map(str, words)])

    assert convert("ab") == 0
    cut, whole = Checkpoint(tmp_path / "ab", target), load_file(target / "model.safetensors")
    assert cut.ids.tolist() == [tiny.EOS, A, B, NEWLINE]
    assert torch.equal(cut.tensors["lm_head.weight"], whole["lm_head.weight"][cut.ids])
    assert C not in draft.ids
    assert convert("ac") == 1
    assert "no row for 1 of the 4 tokens" in capsys.readouterr().err


@pytest.mark.parametrize("messy", ["\ufeffab\r\n\r\nba \r\n".encode(), "ab\nba".encode("utf-16")])
def test_messy_text_counts_like_clean_text(vocab, messy):
    assert vocab(messy, "--json", "--size", 2) == vocab("ab\nba\n", "--json", "--size", 2)


def test_json_gives_every_message_and_answer_but_no_labels(vocab):
    rows = [
        {
            "id": "cccc",
            "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "bb"}],
        },
        {"conversations": [{"from": "gpt", "value": "aaa"}]},
        {"question": "a", "answer": "b"},
    ]
    report = vocab("\n".join(map(json.dumps, rows)), "--json", "--size", 3, name="chats.jsonl")
    assert (report["tokens"], report["built"]["coverage"]) == (8, 1)


def completion(**message):
    return {"id": "x", "choices": [{"message": {"role": "assistant", **message}}]}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "generated_text": "bcc"},
        {"prompt": "a", "what_it_said": "bcc"},
        completion(content="a", tool_calls=[{"function": {"name": "f", "arguments": "bcc"}}]),
        {"custom_id": "r1", "response": {"status_code": 200, "body": completion(content="abcc")}},
    ],
)
def test_a_reply_is_counted_wherever_a_log_has_it(vocab, caplog, row):
    report = vocab(json.dumps(row), "--json", "--size", 3, name="log.jsonl")
    assert (report["tokens"], report["distinct"]) == (4, 3)
    assert ("'what_it_said'] is counted too" in caplog.text) == ("what_it_said" in row)


def test_a_sheet_of_replies_is_counted_and_an_empty_row_is_named(vocab, caplog):
    report = vocab("id,prompt,reply\n1,a,bcc\n2,,", "--json", "--size", 3, name="log.csv")
    assert (report["tokens"], report["distinct"]) == (4, 3)
    assert "line 3: left out a row with no text" in caplog.text


@pytest.mark.parametrize(
    ("content", "flags", "reason"),
    [
        ("a", [], "Give --draft"),
        ("\n \n", ["--size", 2], "holds no text"),
        (b"a\n\x81", ["--size", 2], "Save it as UTF-8"),
        ("a", ["--size", 129], "from 1 to the target's 128"),
        ("a", ["--out", "/no/such/folder/v"], "Cannot write"),
        ("a", ["--draft", smol.DRAFT], "wrong-target"),
    ],
)
def test_bad_input_is_named(vocab, content, flags, reason):
    assert reason in vocab(content, *flags)


def test_the_watch_warns_once_and_only_of_a_lasting_fall(caplog):
    watch = AcceptanceWatch()
    with caplog.at_level(logging.WARNING, "specdial"):
        watch.add(FIRST_WINDOW, FIRST_WINDOW // 2)
        watch.add(LATER_WINDOW - 1, 0)
        assert not caplog.records
        for _ in range(3):
            watch.add(LATER_WINDOW, 0)
    assert ["accept length is 1.00" in message for message in caplog.messages] == [True]
