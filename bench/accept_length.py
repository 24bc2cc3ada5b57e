"""The shipped draft's accept length through SGLang: a chain of 3, greedy, on a CPU.

Run it with the python that scripts/env prints.
"""

import argparse
import sys
from pathlib import Path

from specdial.errors import SpecdialError
from specdial.files import read_prompts
from specdial_dev import smol
from specdial_dev.prompts import encode_chats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, nargs="+", help="text, JSONL or ShareGPT files")
    parser.add_argument("--tokens", type=int, default=128, help="longest answer")
    args = parser.parse_args()
    files = {path: read_prompts(path) for path in args.prompts}
    tokenizer = smol.tokenizer()
    with smol.serve(*smol.CHAIN, overlap=False) as server:
        server.wait()
        server.timeout = 3600
        for path, texts in files.items():
            sampling = {"temperature": 0, "max_new_tokens": args.tokens}
            replies = server.generate(encode_chats(tokenizer, texts), sampling)
            # An answer's first token comes from its prefill.
            tokens = sum(reply["meta_info"]["completion_tokens"] - 1 for reply in replies)
            verifies = sum(reply["meta_info"].get("spec_verify_ct", 0) for reply in replies)
            length = tokens / max(verifies, 1)
            print(f"{path.name}: {length:.2f} ({tokens} tokens in {verifies} verifies)", flush=True)


if __name__ == "__main__":
    try:
        main()
    except SpecdialError as error:
        sys.exit(str(error))
