import json
import re
import subprocess
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from specdial.errors import SpecdialError
from specdial.files import read_conversations, read_prompts, read_text
from support import REPO

TEXTS = ["Café: 2 + 2?", "Say\u2028hi"]
LAYOUTS = {
    "a.txt": "\n".join(TEXTS),
    "a.jsonl": "\n".join(json.dumps({"turns": [t, "More"]}, ensure_ascii=False) for t in TEXTS),
    "b.jsonl": "\n".join(json.dumps({"question": t, "answer": "4"}) for t in TEXTS),
    "sharegpt.json": json.dumps(
        [
            {"conversations": [{"from": "gpt", "value": "Hi"}, {"from": "human", "value": t}]}
            for t in TEXTS
        ],
        indent=1,
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")]
)
def test_every_layout_reads_the_same_however_it_is_saved(tmp_path, name, encoding, ending):
    (tmp_path / name).write_bytes((LAYOUTS[name] + "\n").replace("\n", ending).encode(encoding))
    assert read_prompts(tmp_path / name) == TEXTS


def written(tmp_path, name, content):
    """A list stands for lines of JSON."""
    text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / name


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", [{"messages": [user([{"type": "text", "text": "A"}])]}, {"prompt": "B\nC"}]),
        ("a.jsonl", [{"prompt": ["A", "B\nC"]}]),
        ("a.jsonl", [{"custom_id": t, "body": {"messages": [user(t)]}} for t in ("A", "B\nC")]),
        ("a.jsonl", [{"input": [user("A")]}, {"input": "B\nC"}]),
        ("a.json", [{"prompts": ["A", "B\nC"]}]),
        ("a.json", [{"data": [{"Question": "A"}, {"Question": "B\nC"}]}]),
        ("a.jsonl", [{"text_input": "A"}, {"texts": ["B\nC"]}]),
        ("a.jsonl", [{"inputs": "A"}, {"turns": [{"text": "B\nC"}, {"text": "More"}]}]),
        ("a.jsonl", [{"conversations": [{"content": t}, {"content": "4"}]} for t in ("A", "B\nC")]),
        ("a.jsonl", [{"input": [{"type": "text", "text": t} for t in ts]} for ts in ("A", "BC")]),
        ("a.json", [{"data": [{"payloads": [{"prompt": "A"}]}, {"payload": [{"text": "B\nC"}]}]}]),
        ("a.json", [{"conversations": [[{"messages": [user(t)]}] * 2 for t in ("A", "B\nC")]}]),
        ("a.log", [{"text": "A"}, {"text": "B\nC"}]),
        ("a.csv", 'id,prompt\n1,"A"\n2,"B\nC"\n'),
        ("a.csv", 'sep=;\nPrompt ;Note;;\nA;1,5;;\n;;;\n"B\nC";;;'),
        ("a.tsv", 'answer\tquestion\n4\tA\n5\t"B\nC"'),
    ],
)
def test_requests_and_sheets_give_every_prompt(tmp_path, caplog, name, content):
    assert read_prompts(written(tmp_path, name, content)) == ["A", "B\nC"]
    assert not caplog.text


def test_a_conversation_ends_at_its_last_user_turn_and_keeps_its_settings(tmp_path):
    answer = {"role": "assistant", "content": "A"}
    turns = [{"role": "system", "content": "S"}, user("hi"), answer, user("Q"), answer]
    tools = [{"type": "function", "function": {"name": "f"}}]
    row = {"messages": turns, "temperature": 0.7, "max_completion_tokens": 9, "stop": "."}
    path = written(tmp_path, "a.jsonl", [{**row, "extra_body": {"top_k": 5}, "tools": tools}])
    settings = {"temperature": 0.7, "max_new_tokens": 9, "stop": ["."], "top_k": 5}
    assert read_conversations(path) == [(turns[:4], settings, tools)]


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.jsonl", [{"prompt": "A", "top_k": 0}], {"top_k": -1}),
        ("a.jsonl", [{"prompt": "A", "top_p": 0}], {"top_p": 1, "top_k": 1}),
        ("a.jsonl", [{"text": "A", "sampling_params": {"min_p": 0.1}}], {"min_p": 0.1}),
        ("a.jsonl", [{"prompt": "A", "temperature": None}], {}),
        ("a.csv", "prompt;temperature;top_p\nA;0,7;", {"temperature": 0.7}),
        ("a.jsonl", [{"prompt": "A", "output_tokens": 9}], {"max_new_tokens": 9}),
        ("a.jsonl", [{"text": "A", "output_length": 9, "max_tokens": 5}], {"max_new_tokens": 5}),
        ("a.jsonl", [{"turns": [{"text": "A", "extra": {"top_k": 5}}]}], {"top_k": 5}),
        ("a.jsonl", [{"inputs": "A", "parameters": {"max_new_tokens": 9}}], {"max_new_tokens": 9}),
        ("a.csv", "prompt;top_p;max_tokens\nA;;2.000\nB;0,2;5", {"max_new_tokens": 2000}),
        ("a.csv", "prompt;top_p;max_tokens\nA;;2.000\nB;1,000;5", {"max_new_tokens": 2000}),
        ("a.csv", "prompt,top_p,max_tokens\nA,,2.000\nB,0.200,5.000", {"max_new_tokens": 2}),
        ("a.csv", "prompt;max_tokens\nA;2.048", {"max_new_tokens": 2048}),
        ("a.csv", 'prompt,max_tokens\nA,"2,000"', {"max_new_tokens": 2000}),
        ("a.csv", "prompt;max_tokens\nA;2 000", {"max_new_tokens": 2000}),
    ],
)
def test_settings_become_ones_that_sglang_accepts(tmp_path, name, content, settings):
    assert read_conversations(written(tmp_path, name, content))[0].sampling == settings


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.jsonl", ["A", "", " "], "line 2: left out a prompt that is empty.*and 1 more"),
        ("a.jsonl", [{"messages": [user(["A", {"type": "image_url"}])]}], "a part .* not text"),
        ("a.jsonl", [{"prompt": "A", "response_format": {"type": "json_object"}}], "response_f"),
        ("a.jsonl", [{"prompt": "A", "n": 4}], "left out the setting n"),
        ("a.jsonl", '{"prompt": "B", "prompt": "A"}', "the key 'prompt' is repeated"),
        ("a.csv", "Monday's export\nid,prompt\n1,A", "line 1: left out .*Monday"),
        ("a.csv", "prompt,n\nA,4", "left out the setting n"),
        ("a.jsonl", [{"prompt": "A", "max_tokens": "2.000"}], "must be a whole number"),
        ("a.jsonl", [{"text": "A", "image": "a.png"}], "left out an image"),
        ("a.csv", "A", "no known header"),
        ("a.jsonl", [{"prompt": "A", "top_p": 7}], "line 1: .*top_p, which must be a number"),
        ("a.jsonl", [{"prompt": "A", "max_tokens": -1}], "must be a whole number from 0"),
        ("a.jsonl", [{"prompt": "A", "max_tokens": "1,000"}], "must be a whole number"),
        ("a.jsonl", [{"prompt": "A", "repetition_penalty": 0}], "must be a number from 0.01"),
        ("a.jsonl", [{"prompt": "A", "stop": True}], "stop, which must be text"),
        ("a.jsonl", [{"messages": [{"role": "narrator", "content": "B"}, user("A")]}], "a turn"),
        ("a.jsonl", [{"messages": [user("A"), {"role": "assistant"}]}], "line 1: left out a turn"),
        ("a.jsonl", [{"messages": [user("A"), {"role": "tool", "content": {"t": 3}}]}], "not text"),
    ],
)
def test_nothing_is_left_out_in_silence(tmp_path, caplog, name, content, warning):
    assert read_conversations(written(tmp_path, name, content)) == [([user("A")], {}, None)]
    assert re.search(warning, caplog.text)


def test_as_one_text_a_conversation_is_its_first_user_turn(tmp_path, caplog):
    turns = [{"role": "system", "content": "S"}, user("A"), {"from": "gpt", "value": "B"}]
    rows = [{"messages": [*turns, user("C")]}, {"prompt": "A", "system": "S"}]
    rows += [{"prompt": "A", "messages": turns[2:]}, {"turns": ["", "A"]}]
    assert read_prompts(written(tmp_path, "a.jsonl", rows)) == ["A"] * 4
    assert "of 2 of its conversations, only the first user turn is read" in caplog.text


@pytest.mark.parametrize("lines", [["Hello, world; hi", "Why?"], ["Why?", '"Hi" means?', "A,B"]])
def test_sentences_in_a_file_named_csv_are_prompts(tmp_path, caplog, lines):
    assert read_prompts(written(tmp_path, "a.csv", "\n".join(lines))) == lines
    assert "no known header" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,prompt\n1,A, B", "line 2: more cells"),
        ('id,prompt\n1,"A\n2,B', "line 2: not valid CSV"),
        ("prompt,prompt\nA,B", "two columns 'prompt'"),
        ("prompt;max_tokens\nA;5\nB;2.000", "line 3: 2.000 may mean 2 or 2000"),
        ("prompt,max_tokens\nA,2.000", "line 2: 2.000 may mean 2 or 2000"),
        ("id,words\n1,A", "no column with a known header"),
    ],
)
def test_a_doubtful_sheet_is_refused(tmp_path, content, message):
    with pytest.raises(SpecdialError, match=message):
        read_prompts(written(tmp_path, "a.csv", content))


def test_windows_1252_is_read_with_a_warning(tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes("The café costs €5".encode("cp1252"))
    assert read_prompts(tmp_path / "a.txt") == ["The café costs €5"]
    assert "read as Windows-1252" in caplog.text


def test_an_instruction_keeps_its_input(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"instruction": "Sort", "instances": [{"input": "b a"}]}')
    assert read_prompts(tmp_path / "a.jsonl") == ["Sort\n\nb a"]


def test_a_question_keeps_its_passage_and_its_system_prompt(tmp_path):
    system = {"role": "system", "content": "S"}
    rows = [{"context": "It rained.", "question": "Why?", "prefix": "S"}]
    rows += [{"turns": [{"role": "system", "text": "S"}, {"text": "A"}, {"text": "B"}]}]
    found = [each.messages for each in read_conversations(written(tmp_path, "a.jsonl", rows))]
    assert found == [[system, user("It rained.\n\nWhy?")], [system, user("A")]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n{"prompt": }', "line 2: not valid JSON"),
        (b'\n\n{"answer": "a"}', "line 3: no prompt found"),
        (b'{"input_ids": [1, 2], "output_tokens": 9}', "line 1: .*Token ids are not read"),
        (b'{"prompt": [1, 2]}', "line 1: .*Token ids are not read"),
        (b'{"timestamp": 0, "input_length": 9}', "line 1: .*go to --arrivals"),
        (b'{"prompt": "\x81"}', "not text in UTF-8, UTF-16 or Windows-1252"),
        (b'{"messages": [{"role": "narrator", "content": "a"}]}', "holds no prompts"),
        (b'[{"prompt": "a"},', "no closing"),
        (b"\n", "holds no prompts"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(SpecdialError, match=message):
        read_prompts(tmp_path / "a.jsonl")


@given(
    text=st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff")),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
@example(text="£5", encoding="utf-8")
@example(text="½¾→→ ☃☃ Ã© é", encoding="utf-8")
@example(text="\x1b[0m\x01\x02 a \x00", encoding="utf-8")
@example(text="# coding: latin-1\ncafé", encoding="utf-8")
def test_no_text_is_taken_for_another_encoding(tmp_path_factory, text, encoding):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_bytes(text.encode(encoding))
    assert read_text(path) == text


def test_reading_files_needs_neither_the_client_nor_rich():
    code = (
        "import sys, specdial.vllm_config.translate, specdial.drafts.texts,"
        "specdial.tools.simulation.traces, specdial.tools.simulation.measured,"
        "specdial.tools.bench.summary;"
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", code]
    modules = subprocess.check_output(command, text=True, cwd=REPO / "overlay").split()
    assert "specdial.files" in modules
    assert not {"specdial.operating.client", "rich"} & set(modules)
