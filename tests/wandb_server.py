"""A stand-in for a wandb server on loopback, with just enough of its API for the real client to log a run."""

import contextlib
import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "0" * 40}
        self.down = False  # takes requests, and never answers
        self.closing = threading.Event()
        self.run, self.views, self.lines, self.summary = None, [], {}, "{}"

    @property
    def history(self):
        return [json.loads(line) for _, line in sorted(self.lines.items())]

    def answer(self, query, variables):
        project = {"name": "rlpipe", "entity": {"name": "team"}}
        if "upsertBucket" in query:
            self.run = (self.run or {}) | {name: value for name, value in variables.items() if value is not None}
            bucket = {"id": "1", "name": self.run["name"], "displayName": self.run["displayName"], "project": project}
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
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.down:
            self.server.closing.wait()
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
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def wandb_server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
