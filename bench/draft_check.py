"""Times `specdial draft check` on a 2 GB draft of Llama-3.1-8B's shape, and takes its memory."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WIDTH, INNER, VOCABULARY, KEPT = 4096, 14336, 128256, 48000
SIZES = {"hidden_size": WIDTH, "vocab_size": VOCABULARY, "max_position_embeddings": 8192}
FILES = ("model.safetensors", "pytorch_model.bin")


def write(folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    layer = {
        **{f"self_attn.{name}_proj": (WIDTH // 4, 2 * WIDTH) for name in "kv"},
        **{"self_attn.q_proj": (WIDTH, 2 * WIDTH), "self_attn.o_proj": (WIDTH, WIDTH)},
        **{"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH)},
        "mlp.down_proj": (WIDTH, INNER),
        **dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (WIDTH,)),
    }
    shapes = {f"midlayer.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc": (WIDTH, 3 * WIDTH), "norm": (WIDTH,), "lm_head": (KEPT, WIDTH)}
    shapes["embed_tokens"] = (VOCABULARY, WIDTH)
    tensors = {
        f"{name}.weight": torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()
    }
    ids = torch.randperm(VOCABULARY)[:KEPT].sort().values
    tensors |= {"d2t": ids - torch.arange(KEPT), "t2d": torch.isin(torch.arange(VOCABULARY), ids)}
    config = {
        **SIZES,
        **{"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"},
        **{"num_hidden_layers": 1, "num_attention_heads": 32, "num_key_value_heads": 8},
        **{"intermediate_size": INNER, "draft_vocab_size": KEPT},
    }
    for name, content in {
        "target": {**SIZES, "num_hidden_layers": 32},
        **dict.fromkeys(FILES, config),
    }.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(content))
    save_file(
        {"model.embed_tokens.weight": tensors["embed_tokens.weight"]}, folder / "target" / FILES[0]
    )
    save_file(tensors, folder / FILES[0] / FILES[0])
    torch.save(tensors, folder / FILES[1] / FILES[1])


def evict(folder: Path) -> None:
    """From the page cache, so that the check reads the disk."""
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # Apart, since a child's peak memory starts at its parent's.
        writer = multiprocessing.Process(target=write, args=(folder,))
        writer.start()
        writer.join()
        for file in FILES * 3:
            evict(folder)
            command = ["draft", "check", str(folder / file), "--target", str(folder / "target")]
            started = time.perf_counter()
            child = subprocess.Popen(
                [sys.executable, "-m", "specdial", *command], stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(child.pid, 0)
            seconds, size = time.perf_counter() - started, (folder / file / file).stat().st_size
            print(
                f"{file}, {size / 1e9:.1f} GB: {seconds:.2f} s "
                f"({usage.ru_utime + usage.ru_stime:.2f} s of CPU), "
                f"{usage.ru_maxrss / 1024:.0f} MiB, exit {os.waitstatus_to_exitcode(status)}"
            )


if __name__ == "__main__":
    main()
