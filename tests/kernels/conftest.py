import os

from support.upstream import imported

# Read when Triton is first imported. support/preload.py keeps it from the servers.
os.environ["TRITON_INTERPRET"] = "1"
# Before a test module imports transformers, which notes once whether torchvision is there.
imported("sglang")
