"""As much of the Hugging Face Hub's HTTP interface as its client needs to push and download a model."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

USER = "ada"
TOKEN = "hf_plantedWriteToken"
READ_TOKEN = "hf_plantedReadToken"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    card_data: dict = field(default_factory=dict)

    @property
    def sha(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class LoopbackHub(ThreadingHTTPServer):
    """`received` has every URL and body, and every file once more after decoding."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.large_files, self.received = {}, {}, []
        self.failing = None  # Part of a path, at which requests are refused.

    def has_received(self, text):
        return any(str(text).encode() in content for content in self.received)


class Handler(BaseHTTPRequestHandler):
    def route(self):
        hub, path = self.server, urlsplit(self.path).path
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.received += [self.path.encode(), self.body]
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if hub.failing and hub.failing in path:
            return self.reply({"error": "storage is full"}, 400)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path.startswith("/large/"):
            hub.large_files[hashlib.sha256(self.body).hexdigest()] = self.body
            return self.reply({})
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)(?:/(.*))?)?", path)
        repo = found and hub.repos.get(found[1])
        if not repo or (repo.private and self.token not in (TOKEN, READ_TOKEN)):
            return self.reply({"error": "no such repository"}, 404, {"X-Error-Code": "RepoNotFound"})
        if found[2] in ("auth-check", "preupload", "info", "commit") and not self.may_write(found[1]):
            return self.reject()
        return getattr(self, "on_" + (found[2] or "revision").replace("-", "_"))(found[1], repo, found[3])

    do_GET = do_HEAD = do_POST = do_PUT = route

    def may_write(self, repo_id):
        return self.token == TOKEN and repo_id.startswith(f"{USER}/")

    def reject(self):
        self.reply({"error": "not allowed"}, 403 if self.token in (TOKEN, READ_TOKEN) else 401)

    def create(self, request):
        repo_id = f"{request['organization'] or USER}/{request['name']}"
        if not self.may_write(repo_id):
            return self.reject()
        status = 409 if repo_id in self.server.repos else 200
        self.server.repos.setdefault(repo_id, Repo(request.get("visibility") == "private"))
        self.reply({"url": f"{self.server.url}/{repo_id}"}, status)

    def on_auth_check(self, *_):
        self.reply({})

    def on_revision(self, repo_id, repo, _):
        info = {"id": repo_id, "private": repo.private, "sha": repo.sha, "cardData": repo.card_data}
        self.reply(info | {"siblings": [{"rfilename": name} for name in repo.files]})

    def on_tree(self, _, repo, subpath):
        names = [] if "/" in subpath else repo.files
        self.reply([{"type": "file", "path": n, "size": len(repo.files[n]), "oid": n} for n in names])

    def on_preupload(self, *_):
        names = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
        self.reply({"files": [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]})

    def on_info(self, *_):
        actions = {"actions": {"upload": {"href": f"{self.server.url}/large/"}}}
        self.reply({"objects": [each | actions for each in json.loads(self.body)["objects"]]})

    def on_commit(self, repo_id, repo, _):
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                repo.files[value["path"]] = self.server.large_files[value["oid"]]
        self.server.received += repo.files.values()
        self.reply({"commitUrl": f"{self.server.url}/{repo_id}/commit/{repo.sha}", "commitOid": repo.sha})

    def on_resolve(self, _, repo, subpath):
        content, headers = repo.files.get(subpath.partition("/")[2]), {"X-Repo-Commit": repo.sha}
        if content is None:
            return self.reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        self.reply(content, 200, headers | {"ETag": hashlib.sha1(content).hexdigest()})

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        default_headers = {"Content-Length": len(body), "Content-Type": "application/json"}
        for name, value in (default_headers | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
