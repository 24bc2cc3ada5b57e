"""Stand-ins for servers, on loopback, that hold a real switch."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from specdial.control.changes import on_threshold
from specdial.control.settings import Settings, SettingsError
from specdial.control.switch import Switch
from support.live import update

INFO, CHANGE = "/server_info", "/set_internal_state"
JSON = "application/json"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        code, content = self.server.answer(self.path, self.headers["Authorization"], body)
        self.send_response(code)
        self.send_header("Content-Type", "text/plain" if isinstance(content, str) else JSON)
        self.end_headers()
        content = content.encode() if isinstance(content, str) else content
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    do_POST = do_GET


class Replica(ThreadingHTTPServer):
    def __init__(self, ranks=1, keys=None, fixed=None, settings=None, **info):
        """`keys` and `fixed` answers go by path. `info` is more of /server_info."""
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.keys, self.fixed, self.asked = keys or {}, fixed or {}, []
        self.info, self.keys_seen = info, set()
        self.ranks = [
            Switch(settings or Settings(8), {0: 1, 1: 2, 3: 4}, graphs=True) for _ in range(ranks)
        ]

    def answer(self, path, key, body):
        self.asked.append(path)
        self.keys_seen.add((path, key))
        if path in self.keys and key != f"Bearer {self.keys[path]}":
            return 401, {"error": "Unauthorized"}
        if path in self.fixed:
            return self.fixed[path]
        if path == INFO:
            statuses = [
                {**rank.status(), "on_threshold": on_threshold(rank, 256), "dp_rank": number}
                for number, rank in enumerate(self.ranks)
            ]
            states = [{"specdial": each} for each in reversed(statuses)]  # Any may answer first.
            return 200, {"api_key": "a secret", "internal_states": states, **self.info}
        if path != CHANGE:
            return (200, {}) if path == "/health" else (404, {"detail": "Not Found"})
        try:
            for rank in self.ranks:
                update(rank, json.loads(body)["server_args"])
        except SettingsError as error:
            return 400, {"object": "error", "message": str(error)}
        return 200, [True] * len(self.ranks)
