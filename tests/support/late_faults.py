"""Faults that short prompts and rejected drafts never show. `faults` plants them."""

from specdial.runtime.selfcheck import comparison, long_prompt
from specdial.wrapping import swapped, wrap


def check_weakly_first():
    """The log says what a check with no long prompt and no right drafts would have dropped."""
    from specdial.releases.common import selfcheck as adapter

    def none_right(steps, full, requests):
        return [[0] * requests for _ in steps]

    def prove(stock, attached):
        with (
            swapped(long_prompt, length=lambda *_: 0),
            swapped(comparison, accepts=none_right),
            swapped(attached.switch, drop=lambda depth: None),
        ):
            print(f"a weaker check drops {stock(attached).dropped}", flush=True)
        return stock(attached)

    wrap(adapter.Checker, "_prove", prove)


def no_window(attached, stock, batch, *args, **kwargs):
    """Sliding layers attend to all of the text."""
    backend = attached.scheduler.tp_worker.model_runner.attn_backend
    with swapped(backend, window=1 << 20):
        backend.init_forward_metadata(batch)
        return stock(batch, *args, **kwargs)


def drafts_not_kept(attached, stock, batch, *args, **kwargs):
    """The step's logits are right, but only each root's K and V stay in the cache."""
    result = stock(batch, *args, **kwargs)
    slots = batch.out_cache_loc.view(batch.batch_size, -1)[:, 1:].flatten()
    for cache in attached.scheduler.tp_worker.model_runner.token_to_kv_pool.get_kv_buffer(0):
        cache[slots] = 0
    return result


def index_keys_negated(attached, stock, batch, *args, **kwargs):
    """Only in a decode step, so a one-node verify is sound."""
    from specdial.cpu import sparse

    write, sign = sparse.write_keys, -1 if batch.forward_mode.is_decode() else 1
    with swapped(sparse, write_keys=lambda pages, slots, keys: write(pages, slots, sign * keys)):
        return stock(batch, *args, **kwargs)
