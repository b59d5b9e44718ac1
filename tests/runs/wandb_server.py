"""A stand-in for W&B's server, on loopback. It answers the real client, and keeps what it is sent."""

import base64
import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

KEY, ENTITY = "k" * 40, "me"


@dataclass
class Run:
    fields: dict = field(default_factory=dict)
    lines: dict = field(default_factory=dict)  # of its history, by offset
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    exit_code: int | None = None

    @property
    def history(self):
        return [json.loads(line) for _, line in sorted(self.lines.items())]


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.views, self.artifacts = {}, [], []
        self.is_down, self.goes_down_once_a_run_starts, self.turned_away = False, False, 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def named(self, name):
        (run,) = (run for run in self.runs.values() if run.fields.get("displayName") == name)
        return run

    def stream(self, name, update):
        run, files = self.runs[name], update.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run.lines |= dict(enumerate(history["content"], history["offset"]))
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        if update.get("complete"):
            run.exit_code = update["exitcode"]
        return {"exitcode": None, "limits": {}}

    def graphql(self, query, variables):
        operation = re.search(r"(?:query|mutation)\s+(\w+)", query)[1]
        if answer := getattr(self, f"_{operation}", None):
            return answer(**variables)
        return {"viewer": {"id": "1", "entity": ENTITY, "username": ENTITY}, "serverInfo": {"features": []}}

    def _UpsertBucket(self, **fields):
        name = fields.get("name") or fields["id"]
        self.is_down |= self.goes_down_once_a_run_starts and name not in self.runs
        run = self.runs.setdefault(name, Run())
        run.fields |= {key: value for key, value in fields.items() if value}
        entity = {"id": "1", "name": run.fields.get("entity", ENTITY)}
        project = {"id": "1", "name": run.fields["project"], "entity": entity}
        bucket = {"id": name, "name": name, "displayName": run.fields.get("displayName"), "project": project}
        return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run.lines)}}}

    def _RunResumeStatus(self, name, **where):
        if (run := self.runs.get(name)) is None:
            return {"model": {"bucket": None}}
        tail = [line for _, line in sorted(run.lines.items())[-1:]]
        bucket = {"id": name, "name": name, "config": run.fields["config"], "wandbConfig": '{"t": {}}'}
        bucket |= {"historyLineCount": len(run.lines), "eventsLineCount": 0, "logLineCount": 0}
        bucket |= {
            "historyTail": json.dumps(tail),
            "eventsTail": "[]",
            "summaryMetrics": json.dumps(run.summary),
        }
        return {"model": {"bucket": bucket}}

    def _CreateRunFiles(self, run, files, **where):
        urls = [{"name": name, "uploadUrl": f"{self.url}/upload/{run}/{name}"} for name in files]
        return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": urls}}

    def _ArtifactType(self, **where):
        return {"project": None}

    def _CreateArtifact(self, **fields):
        self.artifacts.append(fields)
        artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": artifact}}

    def _UpsertView2(self, **view):
        self.views.append(view)
        return {"upsertView": {"view": {"id": "1", "name": view["name"]}, "inserted": True}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._body()
        key = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if self.server.is_down:
            self.server.turned_away += 1
            self._reply(503, {})
        elif key != f"api:{KEY}":
            self._reply(401, {"errors": [{"message": "user is not logged in"}]})
        elif self.path.endswith("/file_stream"):
            self._reply(200, self.server.stream(self.path.split("/")[-2], json.loads(body)))
        else:
            request = json.loads(body)
            self._reply(200, {"data": self.server.graphql(request["query"], request.get("variables") or {})})

    def do_PUT(self):
        _, _, run, name = unquote(self.path).split("/", 3)
        self.server.runs[run].files[name] = self._body()
        self._reply(200, {})

    def log_message(self, *arguments):
        pass

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _reply(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
