"""Servers with LoRA adapters, and what the tests ask of their schedulers."""

import concurrent.futures
import time
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

from specdial.runtime.graphs.plan import GraphPlan, Stock
from specdial.wrapping import on_import, wrap
from specdial_dev import loras
from support import RELEASE, fleet
from support.attachment import adapter
from support.runs import Request, prompts, run

NAMES = ["one", None, "two"]  # of one batch's adapters


class Adapted:
    """Models with two adapters from the start, and a third that a server can load."""

    def __init__(self, models, folder, modules=("o_proj",), gain=0.4):
        """With any other `modules`, SGLang's own kernels are interpreted."""
        self.models, self.plain, self.answers = models, None, {}
        self.condition = "quick_lora" if modules == ("o_proj",) else None
        self.paths = {
            name: loras.write(folder / name, models.target, seed, modules, rank, gain)
            for seed, (name, rank) in enumerate({"one": 8, "two": 4, "late": 8}.items())
        }
        self.flags = ["--lora-paths", *(f"{name}={self.paths[name]}" for name in ("one", "two"))]

    def start(self, worker, *more, flags=None, sizes=(2, 4), **options):
        """A batch of three is padded."""
        graphs = ["--cuda-graph-bs-decode", *sizes, fleet.LARGEST_GRAPH, max(sizes)]
        everything = [*(flags or self.flags), *graphs, "--context-length", 128, *more]
        options = {"environment": fleet.GRAPHS, "condition": self.condition, **options}
        return self.models.start(worker, *everything, "--skip-server-warmup", **options)

    def expected(self, requests, names=NAMES):
        """A plain server's tokens."""
        key = repr((requests, names))
        if self.plain is None:
            flags = [*self.flags, f"late={self.paths['late']}", "--skip-server-warmup"]
            self.plain = self.models.start("plain-overlap", *flags, condition=self.condition)
        if key not in self.answers:
            self.answers[key] = run(self.plain, requests, lora_path=names).tokens
        return self.answers[key]

    def merged(self, name):
        """The models, with this adapter added to the weights that transformers reads."""
        models = fleet.Models(self.models.target, None)
        halves = load_file(self.paths[name] / "adapter_model.safetensors") if name else {}
        for key in (key for key in halves if ".lora_A" in key):
            own = key.removeprefix("base_model.model.").replace(".lora_A", "")
            update = halves[key.replace(".lora_A", ".lora_B")].float() @ halves[key].float()
            update = update.T if "embed_tokens" in key else update
            models.model.get_parameter(own).data += loras.SCALING * update
        return models

    def greedy(self, requests):
        """What transformers generates for one batch."""
        pairs = zip(NAMES, requests, strict=True)
        return [self.merged(name).greedy([request])[0] for name, request in pairs]

    def echoing(self, tokens=16):
        """The target mostly follows the last token, so an answer to these repeats their middle."""
        texts = prompts(len(NAMES), seed=3, longest=8)
        answers = self.expected([Request(text, tokens) for text in texts])
        pairs = zip(texts, answers, strict=True)
        return [Request([*text, *answer, *text], tokens) for text, answer in pairs]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.plain:
            self.plain.stop()


def with_experts():
    """The backend keeps a mixture's routing buffers, although no CPU can run the experts' LoRA."""
    layer = SimpleNamespace(
        base_layer=SimpleNamespace(top_k=8, num_experts=128),
        _quant_info=SimpleNamespace(w13_weight=torch.zeros(1)),
    )

    def allocate(stock, *, lora_manager, dtype, **_):
        lora_manager.lora_backend.is_moe_lora = True
        lora_manager.init_cuda_graph_moe_buffers(1024, 8, dtype, layer)

    on_import("sglang.srt.model_executor.model_runner")(
        lambda module: wrap(module, "init_lora_cuda_graph_moe_buffers", allocate)
    )


def slab_tokens():
    """What the experts are asked to hold, where off has 32 tokens and the full depth 16."""
    from sglang.srt.lora.lora_manager import LoRAManager

    asked = []
    wrap(LoRAManager, "_reserve_moe_stage_slab", lambda _, manager, **given: asked.append(given))
    plan = GraphPlan([4, 32], {0: 1, 3: 4}, {3: 4}, 32, Stock(3))
    args = SimpleNamespace(moe_runner_backend="lora_triton")
    adapter("lora").size_for_depths(args, SimpleNamespace(plan=plan))
    reserve = LoRAManager._reserve_moe_stage_slab
    reserve(None, is_prefill=True, max_tokens=2048, decode_max_tokens=128)
    reserve(None, is_prefill=False, max_tokens=16)
    return asked


def _held(backend):
    """The bytes of each tensor that graphs may read, by its address."""
    parts = [each for name, each in vars(backend).items() if "cuda_graph" in name or "cg_" in name]
    fields = [getattr(part, "__dict__", part) for part in parts]
    values = (value for each in fields if isinstance(each, dict) for value in each.values())
    storages = (value.untyped_storage() for value in values if torch.is_tensor(value))
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def buffers(probe):
    """By depth: its tensors, the tokens of its experts' buffers, and its part of the reserve."""
    depths, capture = probe.attached.driver.depths, probe.attached.budget.capture
    backend, found = depths.target.lora_manager.lora_backend, {}
    lora = capture.setup.lora
    for depth in depths.widths:
        with depths.at(depth):
            tokens = len(getattr(backend, "moe_cg_buffers", {}).get("token_lora_mapping", ()))
            sizes = capture.plan.of_target[depth]
            reserved = lora.depth_bytes + lora.token_bytes * sizes[-1] * depths.widths[depth]
            found[depth] = _held(backend), tokens, reserved
    return found


def state_key(probe):
    from specdial.releases.common import saved_state

    return saved_state.key(probe.attached.budget.preview, RELEASE, probe.attached.switch)


def load_during(server, new, requests, setting):
    """Loads it once the requests' run has begun. Returns the steps before that, and the run."""
    server.probe("reset")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, server, requests, setting, lora_path=NAMES)
        while not (server.probe("count_steps") or running.done()):
            time.sleep(0.01)
        assert server.call("/load_lora_adapter", new)["success"]
        return server.probe("count_steps"), running.result()
