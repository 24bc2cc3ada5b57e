"""SGLang's real router, with every port on loopback."""

import contextlib
import subprocess
import sys

import psutil

from specdial.operating.client import Client
from specdial.tools.server import free_port
from support.monitoring import eventually


@contextlib.contextmanager
def running(listed, *flags, key=None):
    """Yields once it has each worker of `listed`.

    A worker's model must be a folder here, or the router would look for it on the Hub.
    """
    port = free_port()
    command = [sys.executable, "-m", "sglang_router.launch_router", "--log-level", "warn", *flags]
    command += ["--host", "127.0.0.1", "--port", port]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", port + 233]
    client = Client(f"http://127.0.0.1:{port}", key)
    with subprocess.Popen(list(map(str, command))) as process:

        def is_ready():
            assert process.poll() is None, "The router has stopped."
            return {worker["url"] for worker in client.call("/workers")["workers"]} == set(listed)

        try:
            eventually(is_ready, "the router's workers")
            sockets = psutil.Process(process.pid).net_connections()
            assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
            yield client
        finally:
            process.kill()
