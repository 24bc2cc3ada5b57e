"""For tests that serve a draft."""

from specdial import cli
from specdial.harness.client import greedy

SKIP = "--speculative-skip-draft-check"


def convert(draft, target):
    out = draft.with_name("converted")
    assert cli.main(["draft", "convert", str(draft), str(out), "--target", str(target)]) == 0
    return out


def verifies(server, prompts, tokens):
    replies = server.generate(prompts, greedy(tokens))
    # With unfilled weights a reply may have no count, which is taken as nothing accepted.
    return [reply["meta_info"].get("spec_verify_ct", tokens) for reply in replies]
