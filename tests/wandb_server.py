"""A stand-in for a wandb server on loopback, with just enough of its API for the real client to log a run.

It is also an HTTPS proxy that forwards nothing and answers every request itself. A process with `server.proxy` among
its variables therefore stays on loopback whichever host its login names, wandb's default included.
"""

import base64
import contextlib
import functools
import gzip
import json
import re
import ssl
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KEY = "0" * 40
DEFAULT_HOST, OLDER_HOST = "api.forge.coreweave.com", "api.wandb.ai"
LOGINS = ("fresh", "older", "variable", "self-hosted")


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": KEY}
        self.proxy = {"WANDB_INSECURE_DISABLE_SSL": "true", "WANDB_ERROR_REPORTING": "false"}
        for name, value in {"https_proxy": self.url, "no_proxy": "127.0.0.1,localhost"}.items():
            self.proxy |= {name: value, name.upper(): value}
        self.hosts = set()  # that the client meant to reach
        self.down = False  # takes requests, and never answers
        self.awake = threading.Event()  # requests wait while it is clear
        self.awake.set()
        self.closing = threading.Event()
        self.run, self.views, self.lines, self.summary = None, [], {}, "{}"

    def log_in(self, kind, home):
        """Leave in `home` what one of LOGINS leaves there, and return the variables that go with it."""
        if kind == "variable":
            return {"WANDB_API_KEY": KEY}
        host = {"fresh": DEFAULT_HOST, "older": OLDER_HOST, "self-hosted": self.url.removeprefix("http://")}[kind]
        Path(home, ".netrc").write_text(f"machine {host}\n  login user\n  password {KEY}\n")
        if kind == "self-hosted":
            Path(home, ".config/wandb").mkdir(parents=True, exist_ok=True)
            Path(home, ".config/wandb/settings").write_text(f"[default]\nbase_url = {self.url}\n")
        return {}

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # a client may give up
            super().handle_error(request, address)

    @property
    def history(self):
        return [json.loads(line) for _, line in sorted(self.lines.items())]

    def answer(self, query, variables):
        project = {"name": "rlpipe", "entity": {"name": "team"}}
        if "upsertBucket" in query:
            self.run = (self.run or {}) | {name: value for name, value in variables.items() if value is not None}
            bucket = {
                "id": "1",
                "name": self.run["name"],
                "displayName": self.run.get("displayName"),
                "project": project,
            }
            return {"upsertBucket": {"bucket": bucket}}
        if "RunResumeStatus" in query:
            return {"model": project | {"bucket": self.run and self._resumed()}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/files"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "upsertView" in query:
            self.views.append(variables)
            return {"upsertView": {"view": {"id": "1", "name": variables["name"]}}}
        if re.search(r"\bviewer\b", query):
            return {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}
        return {}

    def stream(self, files):
        if chunk := files.get("wandb-history.jsonl"):
            self.lines |= dict(enumerate(chunk["content"], chunk["offset"]))
        if chunk := files.get("wandb-summary.json"):
            self.summary = chunk["content"][-1]

    def _resumed(self):
        return {
            "id": "1",
            "name": self.run["name"],
            "config": self.run["config"],
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": self.summary,
            "historyLineCount": len(self.lines),
            "historyTail": json.dumps([self.lines[max(self.lines)]] if self.lines else []),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }


class _Handler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        with contextlib.suppress(OSError), _tls().wrap_socket(self.connection, server_side=True) as inner:
            _Handler(inner, self.client_address, self.server)

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.down:
            self.server.closing.wait()
            return
        self.server.awake.wait()
        self.server.hosts.add(self.headers["Host"])
        credentials = base64.b64encode(f"api:{KEY}".encode()).decode()
        if self.path.endswith("graphql") and self.headers["Authorization"] not in (
            f"Basic {credentials}",
            f"Bearer {KEY}",
        ):
            self.send_error(401)
            return
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        reply = {}
        if self.path.endswith("graphql"):
            request = json.loads(body)
            reply = {"data": self.server.answer(request["query"], request.get("variables") or {})}
        elif self.path.endswith("file_stream"):
            self.server.stream(json.loads(body).get("files") or {})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(text)

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass


@functools.cache
def _tls():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.TemporaryDirectory() as folder:
        command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=stand-in -keyout key.pem -out certificate.pem"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        context.load_cert_chain(f"{folder}/certificate.pem", f"{folder}/key.pem")
    return context


@contextlib.contextmanager
def wandb_server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.awake.set()
            server.shutdown()
