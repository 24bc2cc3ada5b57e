import argparse

import pytest

from specdial.numbers import count_argument, whole_number
from specdial.vllm_config import keys


@pytest.mark.parametrize("value", [8, "8", " 8\n", "+8", "08"])
def test_a_whole_number_reads_the_same_in_every_form(value):
    assert whole_number(value, least=8) == 8


@pytest.mark.parametrize("value", [7, "-8", "", "8.5", True, None, "1e3", "²", [8], "9" * 5000])
def test_anything_else_is_none(value):
    assert whole_number(value, least=8) is None


def test_a_vllm_config_may_write_one_as_a_float():
    assert keys.whole_number("tokens", 3.0, 1) == 3


def test_an_argument_is_refused_with_its_range():
    assert count_argument(1)("1_024") == 1024
    with pytest.raises(argparse.ArgumentTypeError, match="from 1 up, not '0'"):
        count_argument(1)("0")
    with pytest.raises(argparse.ArgumentTypeError, match="from 8 to 99, not '100'"):
        count_argument(8, below=100)("100")
