"""Its driver. The worker verifies as n-gram's does, so the driver starts from n-gram's."""

from sglang.srt.runtime_context import get_parallel

from specdial.releases.common.trie import Trie
from specdial.releases.sglang_0_5_23.ngram import NgramDepths, NgramDriver


class ParrotDriver(NgramDriver):
    def resume(self, batch):
        """A parrot has nothing to learn from the text that it missed."""
        self.draft.forget()


def build(site):
    worker = site.scheduler.draft_worker
    trie = Trie(worker, get_parallel().tp_group, site.counters)
    depths = NgramDepths(worker, trie, site.sizes)
    return ParrotDriver(worker, depths, trie, site.counters)
