"""The test kits that ship in sglang.test, against a server whose mode is flipping.

The accuracy kit needs a data set, and the performance kit a GPU's speed.
"""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from specdial_dev.smol import DRAFT, fetch
from support import fleet, since
from support.runs import Flip, control
from support.upstream import imported

if not since("1.0.1"):
    pytest.skip("the kits are 1.0.1's", allow_module_level=True)

pytestmark = pytest.mark.full

ON_TINY = [
    ("Parity", "parity_vs_reference"),
    ("Logprob", "logprob_start_len"),
    ("Logprob", "logprob_match"),
    ("Logprob", "logprob_decode_match_prefill"),
    ("Logprob", "token_ids_logprob_ragged"),
    ("Penalty", "penalty_mixed"),
    ("HiddenStates", "return_hidden_states"),
    ("Logprob", "logprob_mixed"),
    ("Feature", "radix_attention"),
    ("Feature", "request_abort"),
]
# These need a model that can finish a JSON object.
ON_SMOL = [
    ("Feature", "constrained_decoding"),
    ("Grammar", "grammar_structured_output_no_trailing_tokens"),
    ("Grammar", "grammar_logprob_count_matches_completion_tokens"),
]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The kits send token ids up to 32,000, and prompts of thousands of tokens."""
    models = fleet.tiny_models(
        tmp_path_factory.mktemp("wide"), vocab_size=32000, max_position_embeddings=4096
    )
    yield models
    models.stop()


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    """Asked for "a json" with no example, SmolLM2 never closes the object."""
    template = tmp_path_factory.mktemp("terse") / "chat.jinja"
    template.write_text('Ada: {"name": "Ada", "age": 36}\nBen: {"name": "Ben", "age": 41}\nEli: ')
    models = fleet.Models(fetch(), DRAFT, "--chat-template", template, "--context-length", 512)
    yield models
    models.stop()


def run_kit(models, kit_name, test):
    # The module of the accuracy kit imports `datasets`, which none of these tests use.
    sys.modules.setdefault("datasets", mock.Mock(__spec__=SimpleNamespace()))
    imported("sglang")  # by itself, since it empties a variable that the kits cannot read empty
    kits = imported("sglang.test.kits.spec_server_kits")
    base = imported("sglang.test.server_fixtures.spec_eagle_fixture").SpecEagleServerBase
    server = models.shared("overlap")
    case = type("Case", (getattr(kits, f"Spec{kit_name}Kit"), base), {})(f"test_{test}")
    case.base_url, case.model = server.url, str(models.target)
    case.process = SimpleNamespace(poll=lambda: None if server.running else 1)
    case.radix_num_nodes, case.radix_seed = 40, 0
    if kit_name == "Parity":
        plain = models.shared("plain-overlap").url
        case.parity_ref_outputs = {text: kits._greedy(plain, text) for text in case.parity_prompts}

    control(server, Flip(0.5))
    before = server.status()
    getattr(case, f"test_{test}")()
    after = server.status()
    assert after["plain_steps"] > before["plain_steps"]
    if kit_name != "HiddenStates":  # such batches run off
        assert after["speculative_steps"] > before["speculative_steps"]


@pytest.mark.parametrize(("kit", "test"), ON_TINY)
def test_on_a_tiny_model(wide, kit, test):
    run_kit(wide, kit, test)


@pytest.mark.parametrize(("kit", "test"), ON_SMOL)
def test_on_a_real_model(terse, kit, test):
    run_kit(terse, kit, test)
