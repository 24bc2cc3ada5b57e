"""Servers that run SGLang's GPU attention backends and graph runners, on the CPU."""

from specdial.cpu import graphs
from specdial.operating.client import greedy
from specdial.tools.gpucheck import tiny
from specdial.wrapping import wrap
from support import RELEASE, fleet

BACKENDS = {
    "triton": "TritonAttnBackend",
    "fa3": "FlashAttentionBackend",
    "flashinfer": "FlashInferAttnBackend",
}


def shallow_models(folder):
    """The interpreter's time goes by layers and heads, so the target has few, and wide heads."""
    heads = {"num_attention_heads": tiny.HEADS // 2, "num_key_value_heads": tiny.KV_HEADS // 2}
    heads["head_dim"] = 2 * tiny.HEAD_DIM
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    target = tiny.write_target(folder / "target", num_hidden_layers=4, **heads)
    tiny.write_target(folder / "small", num_hidden_layers=2)
    return fleet.Models(target, tiny.write_draft(folder / "draft", eagle_config=taps))


def flags(backend, sizes=(2, 4), context=128):
    """Each captured size costs three passes at each depth. A batch between sizes is padded."""
    listed = "--cuda-graph-bs" if fleet.HAS_V1 else "--cuda-graph-bs-decode"
    return [
        *("--attention-backend", backend, "--context-length", context),
        *(listed, *sizes, fleet.LARGEST_GRAPH, max(sizes)),
        *("--triton-attention-num-kv-splits", 2, "--skip-server-warmup"),
    ]


def start(models, backend, worker, *more, sizes=(2, 4), context=128, environment=None, **options):
    """As `Models.start`. Each step of a `Run` on this server also has the keys of `Watcher`."""
    everything = [*flags(backend, sizes, context), *more]
    variables = {**fleet.GRAPHS, **(environment or {})}
    server = models.start(worker, *everything, environment=variables, **options)
    try:
        if RELEASE == "0.5.9":  # with no warm-up, it answers no control call before a request
            server.generate([[1, 2]], [greedy(1)])
        server.probe_all("call", _watch)
    except BaseException:
        server.stop()
        raise
    return server


def _watch(probe):
    Watcher(probe)


def _kernel_name(function, args):
    if function.__module__ == "specdial.cpu.interpreter":
        return args[1].fn.__name__
    return f"{function.__module__.partition('.cpu.')[2]}.{function.__name__}"


def _kernels_of(graph):
    packages = ("specdial.cpu.", "specdial_dev.cpu.")
    ours = (op for op in graph.operations if op.function.__module__.startswith(packages))
    return {_kernel_name(op.function, op.arguments[0]) for op in ours}


class Watcher:
    """Lives in a scheduler process, and adds to the probe's record of each decode step:

    backend       the class of the target's attention backend
    host_lengths  whether the worker was given the requests' lengths on the host
    replayed      for each graph that was replayed, the names of its kernels
    eager         the names of the kernels that ran outside a graph
    """

    def __init__(self, probe):
        self.probe, self.step = probe, self._blank()
        scheduler = probe.scheduler
        wrap(scheduler, "run_batch", self._run)
        wrap(scheduler.model_worker, "forward_batch_generation", self._generate)
        wrap(scheduler.tp_worker.model_runner, "forward", self._forward)
        wrap(graphs.ImitatedGraph, "replay", self._replay)
        wrap(graphs, "launch", self._launch)

    def _blank(self):
        return {"replayed": [], "eager": set()}

    def _run(self, stock, *args, **kwargs):
        self.step, count = self._blank(), len(self.probe.steps)
        result = stock(*args, **kwargs)
        if len(self.probe.steps) > count:
            self.probe.steps[-1].update(self.step)
        return result

    def _generate(self, stock, batch, *args, **kwargs):
        self.step["host_lengths"] = batch.seq_lens_cpu is not None
        return stock(batch, *args, **kwargs)

    def _forward(self, stock, *args, **kwargs):
        backend = self.probe.scheduler.tp_worker.model_runner.attn_backend
        self.step["backend"] = type(backend).__name__
        return stock(*args, **kwargs)

    def _replay(self, stock, graph):
        self.step["replayed"].append(_kernels_of(graph))
        return stock(graph)

    def _launch(self, stock, kernel, /, *args, **kwargs):
        self.step["eager"].add(_kernel_name(kernel, args))
        return stock(kernel, *args, **kwargs)
