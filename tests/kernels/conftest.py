import os

# Read when Triton is first imported. support/preload.py keeps it from the servers.
os.environ["TRITON_INTERPRET"] = "1"
