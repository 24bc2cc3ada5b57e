import json

import pytest

from specdial.errors import SpecdialError
from specdial.harness.prompts import read_prompts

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


def test_an_instruction_keeps_its_input(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"instruction": "Sort", "instances": [{"input": "b a"}]}')
    assert read_prompts(tmp_path / "a.jsonl") == ["Sort\n\nb a"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n{"prompt": }', "line 2: not valid JSON"),
        (b'\n\n{"answer": "a"}', "line 3: no prompt found"),
        (b'{"prompt": "caf\xe9"}', "line 1: not UTF-8"),
        (b"\n", "holds no prompts"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(SpecdialError, match=message):
        read_prompts(tmp_path / "a.jsonl")
