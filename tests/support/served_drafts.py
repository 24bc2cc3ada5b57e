"""For tests that serve a draft."""

import requests

from specdial import cli
from specdial.errors import SpecdialError
from specdial.operating.client import greedy

SKIP = "--speculative-skip-draft-check"


def convert(draft, target):
    out = draft.with_name("converted")
    assert cli.main(["draft", "convert", str(draft), str(out), "--target", str(target)]) == 0
    return out


def verifies(server, prompts, tokens):
    replies = server.generate(prompts, greedy(tokens))
    # With unfilled weights a reply may have no count, which is taken as nothing accepted.
    return [reply["meta_info"].get("spec_verify_ct", tokens) for reply in replies]


def unless_it_crashes(serve):
    """What `serve` returns, or None if its server died. A time-out is no crash."""
    try:
        return serve()
    except requests.ConnectionError:
        return None
    except SpecdialError as error:
        if "The server stopped while starting" not in str(error):
            raise
        return None
