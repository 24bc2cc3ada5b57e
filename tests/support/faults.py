"""Ways to break the switch on purpose. Each runs before a server starts."""

import copy

from specdial import releases
from specdial.runtime import fill, upkeep
from specdial.wrapping import wrap
from support import RELEASE


def adapter(module):
    return releases.load(RELEASE, module)


def after_attaching(change):
    def attach(stock, attachment):
        stock(attachment)
        change(attachment)

    wrap(adapter("attach").Attachment, "attach", attach)


def skipped_fill():
    after_attaching(lambda attached: wrap(attached.draft.fill, "write", lambda *args: None))


def unlisted_draft():
    upkeep.DRAFTS = ()


def miswritten_fill():
    def write(stock, self, features, tokens, positions, slots):
        stock(self, features, tokens, positions + 1, slots)

    wrap(fill.Eagle3Fill, "write", write)


def only_v1_hooked():
    del adapter("steps").WORKERS["EAGLEWorkerV2"]


def off_step_in_verify_graph():
    def change(attached):
        target = attached.steps.target
        target.view.graph_runner = target.runner.graph_runner

    after_attaching(change)


def stale_attention_buffer():
    def change(attached):
        wrap(attached.steps.target.view.attn_backend, "plan_graph", lambda *args: None)

    after_attaching(change)


def wrong_fill(right, mistake):
    def write(features, tokens, positions, slots):
        if mistake == "position":
            positions = positions + 1
        elif mistake == "token":
            tokens = tokens.roll(1)
        elif mistake == "state":
            features = features.roll(1, 0)
        elif mistake == "last row":
            slots = slots * (slots < slots.max())
        right.write(features, tokens, positions, slots)

    wrong = copy.copy(right)
    wrong.write = write
    return wrong
