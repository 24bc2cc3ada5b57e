"""The HTTP client, against a small server on loopback."""

import json
import math
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from specdial.operating.client import Client, RequestError, cause


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, status, kind, content):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        if self.path == "/text":
            self.answer(200, "text/plain", "café".encode())
        elif self.path == "/empty":
            self.answer(200, "application/json", b"")
        elif self.path == "/refuse":
            self.answer(400, "text/plain", b"no")
        elif self.path == "/slow":
            self.server.go_on.wait(30)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/generate":
            self.events(body["chunked"], body.get("dies"))
        else:
            echo = {"body": body, "key": self.headers["Authorization"]}
            self.answer(200, "application/json; charset=utf-8", json.dumps(echo).encode())

    def events(self, chunked, dies):
        def send(piece):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece) if chunked else piece)

        self.send_response(200)
        if chunked:
            self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        send(b'data: {"n"')
        send(b": 1}\n\n")
        self.server.go_on.wait(30)
        if not dies:
            send(b'data: {"n": 2}\n\ndata: [DONE]\n\n')
            send(b"")


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.go_on = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()


@pytest.fixture
def client(server):
    return Client(f"http://127.0.0.1:{server.server_port}/", "key", timeout=10)


@pytest.fixture
def unserved():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def test_json_and_text_come_back_decoded(client):
    assert client.call("/echo", {"a": math.inf}) == {"body": {"a": math.inf}, "key": "Bearer key"}
    assert client.call("/echo", {})["body"] == {}
    assert client.call("/text") == "café"
    assert client.call("/empty") == ""


def test_a_refusal_has_its_status_and_body(client):
    with pytest.raises(RequestError, match="/refuse answered 400: no") as refusal:
        client.call("/refuse")
    assert (refusal.value.status, refusal.value.body) == (400, "no")


def test_no_proxy_is_used(client, unserved, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", unserved)
    assert client.call("/text") == "café"


@pytest.mark.parametrize("chunked", [True, False])
def test_each_event_arrives_before_the_next_is_sent(server, client, chunked):
    events = client.stream({"chunked": chunked})
    assert next(events) == {"n": 1}
    server.go_on.set()
    assert list(events) == [{"n": 2}]


def failure_of(function, argument):
    with pytest.raises(OSError) as failure:
        function(argument)
    return cause(failure.value)


def test_a_server_that_is_not_up_has_died_or_is_slow_is_told_apart(client, unserved):
    assert isinstance(failure_of(Client(unserved).call, "/text"), ConnectionRefusedError)
    assert isinstance(failure_of(client.call, "/hang-up"), ConnectionResetError)
    client.timeout = 0.2
    assert isinstance(failure_of(client.call, "/slow"), TimeoutError)


def test_a_stream_that_stalls_raises_and_one_that_is_cut_ends(server, client):
    stalling = Client(client.url, timeout=0.2).stream({"chunked": True, "dies": True})
    assert isinstance(failure_of(list, stalling), TimeoutError)
    server.go_on.set()
    assert list(client.stream({"chunked": True, "dies": True})) == [{"n": 1}]
