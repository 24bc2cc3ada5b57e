"""Weight updates, as a trainer sends them."""

import json
import sys
from types import SimpleNamespace

import torch
from safetensors.torch import load, load_file, save

from specdial.tools.gpucheck import tiny as tiny_files
from specdial.tools.gpucheck import tiny_block
from specdial_dev.cpu.memory_saver import SCRAMBLED
from support import HAS_V1, fleet, since
from support.upstream import imported

HAS_SESSIONS = since("0.5.21")  # of updates, which also brought the selector
ATTENTION = "layers.0.self_attn."


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def rewritten(source, folder, weights):
    tiny_files.write_tokenizer(
        tiny_files.save(folder, json.loads((source / "config.json").read_text()), weights)
    )
    return folder


def trained(models, folder):
    """The same target with every tensor changed, but so little that its draft is still of use."""
    weights = {
        name: weight + 0.3 * weight.roll(1, 0) for name, weight in weights_of(models.target).items()
    }
    return fleet.Models(rewritten(models.target, folder, weights), models.draft)


def unbiased(folder, method, target, **changes):
    """As published drafts are. SGLang stacks the projections of all layers only for these."""
    fleet.BLOCKS[method](folder, target, attention_bias=False, **changes)
    weights = weights_of(folder)
    kept = {k: v for k, v in weights.items() if not (ATTENTION in k and k.endswith("bias"))}
    tiny_files.save_weights(folder / "model.safetensors", kept)
    return folder


def with_a_mask(folder, target):
    unbiased(folder, "dflash", target)
    mask = {"embedding": torch.ones(tiny_files.WIDTH) / 100, "mask_token_id": tiny_block.MASK}
    torch.save(mask, folder / "mask_embedding.pt")
    return folder


def from_disk(server, folder):
    server.flush_cache()
    body = {"model_path": str(folder), "recapture_cuda_graph": True}
    assert server.call("/update_weights_from_disk", body)["success"]


def _in_a_session(server, route, body):
    server.flush_cache()
    if HAS_SESSIONS:
        server.call("/begin_weight_update", {})
    try:
        assert server.call(route, body)["success"]
    finally:
        if HAS_SESSIONS:
            server.call("/end_weight_update", {})


def from_tensors(server, weights, bucket=False, **body):
    tensors = [(name, weight.clone()) for name, weight in weights.items()]
    if bucket:
        flat = imported("sglang.srt.weight_sync.tensor_bucket").FlattenedTensorBucket(tensors)
        tensors = {"flattened_tensor": flat.get_flattened_tensor(), "metadata": flat.get_metadata()}
        body["load_format"] = "flattened_bucket"
    serializer = imported("sglang.srt.utils").MultiprocessingSerializer
    body["serialized_named_tensors"] = [serializer.serialize(tensors, output_str=True)]
    _in_a_session(server, "/update_weights_from_tensor", body)


def over_a_release(server, weights):
    """As a trainer on the same GPU does it. The KV cache comes back last, to leave it room."""
    server.call("/release_memory_occupation", {})
    server.call("/resume_memory_occupation", {"tags": ["weights"]})
    from_tensors(server, weights, bucket=True)
    server.call("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})


def _be_the_trainer(probe, names, saved):
    """Stands in for both transports. Each then delivers these tensors once."""
    runner = probe.attached.scheduler.tp_worker.model_runner
    loaded = load(saved)
    tensors = {name: loaded[name] for name in names}
    stock, waiting, group = torch.distributed.broadcast, list(tensors.values()), object()

    def broadcast(tensor, *args, **options):
        if options.get("group") is not group:
            return stock(tensor, *args, **options)
        tensor.copy_(waiting.pop(0))
        return SimpleNamespace(wait=lambda: None)

    def extension(receiver):
        def update(handles):
            receiver.model.load_weights(list(tensors.items()))

        return SimpleNamespace(update_weights_from_ipc=update)

    getattr(runner, "weight_updater", runner)._model_update_group["trainer"] = group
    torch.distributed.broadcast = broadcast
    module = SimpleNamespace(SGLangCheckpointEngineWorkerExtensionImpl=extension)
    sys.modules["sglang.srt.checkpoint_engine.checkpoint_engine_worker"] = module


def _offer(server, weights):
    server.probe("call", _be_the_trainer, list(weights), save(weights))


def from_distributed(server, weights):
    _offer(server, weights)
    body = {
        "names": list(weights),
        "dtypes": [str(each.dtype).removeprefix("torch.") for each in weights.values()],
        "shapes": [list(each.shape) for each in weights.values()],
    }
    _in_a_session(server, "/update_weights_from_distributed", {**body, "group_name": "trainer"})


def from_ipc(server, weights):
    _offer(server, weights)
    server.flush_cache()
    assert server.call("/update_weights_from_ipc", {"zmq_handles": {}})["success"]


def prefixed(weights):
    return {f"draft.{name}": weight for name, weight in weights.items()}


def recapture(probe):
    """What `recapture_cuda_graph` does on a GPU. Says whether the other depths are new too."""
    depths = probe.attached.driver.depths
    before = depths.variants[0]
    getattr(depths.target, "init_device_graphs" if HAS_V1 else "init_decode_cuda_graph")()
    return depths.variants[0] is not before


def copies(probe):
    """What DFlash's worker has derived from weights."""
    worker, found = probe.attached.scheduler.draft_worker, {}
    found["table"] = worker._full_embed_gpu
    found["stacked"] = getattr(worker._fused_kv_helper, "flat_kv_weight", None)
    return {name: each.detach().numpy().copy() for name, each in found.items() if each is not None}


def mask_row(probe):
    table = probe.scheduler.tp_worker.model_runner.model.get_input_embeddings()
    return table.weight[tiny_block.MASK].tolist()


def scrambled(probe):
    """The parts of an EAGLE-3 server that the memory saver has lost."""
    target = probe.scheduler.tp_worker.model_runner
    parts = {
        "target": target.model.lm_head.weight,
        "draft": probe.scheduler.draft_worker.draft_worker.draft_runner.model.lm_head.weight,
        "KV cache": target.token_to_kv_pool.get_key_buffer(0),
        "table of slots": target.req_to_token_pool.req_to_token[1:],
    }
    return {name for name, each in parts.items() if (each.view(torch.uint8) == SCRAMBLED).all()}
