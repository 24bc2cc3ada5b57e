"""Reaches the parts of specdial in a test server, whatever the release."""

import importlib

from specdial.catalog.supported import RELEASES
from specdial.wrapping import wrap
from support import HAS_V1, RELEASE


def adapter(module):
    return importlib.import_module(f"specdial.releases.{RELEASES[RELEASE].adapter}.{module}")


def around_attaching(attach):
    from specdial.releases.startup import Attachment

    wrap(Attachment, "attach", attach)


def after_attaching(change):
    def attach(stock, attachment):
        stock(attachment)
        change(attachment)

    around_attaching(attach)


GRAPH_RUNNER = "graph_runner" if HAS_V1 else "decode_cuda_graph_runner"


def of_target(attached, depth, name):
    with attached.driver.depths.at(depth):
        return getattr(attached.driver.depths.target, name)
