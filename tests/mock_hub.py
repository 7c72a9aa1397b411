"""A Hugging Face Hub and an OPUS API on the loopback interface, with only the endpoints that their real clients use."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


def compute_sha1(value):
    return hashlib.sha1(value if isinstance(value, bytes) else value.encode()).hexdigest()


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.branches, self.gated, self.zips = {}, {}, set(), {}
        self.requests, self.sent, self.cut = [], {}, set()
        self.get_failure = lambda index: None  # the status and headers with which request number `index` fails

    def add(self, repo, files, revision="main"):
        """Add `files` to a branch or a commit. A repository has no other revision."""
        commit = (
            revision if re.fullmatch("[0-9a-f]{40}", revision) else compute_sha1(f"{repo}{revision}{len(self.repos)}")
        )
        commit = self.branches.setdefault((repo, revision), commit)
        self.repos.setdefault((repo, commit), {}).update(files)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_body(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file(self, name, body, **headers):
        size, status = len(body), 200
        if requested := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start = int(requested[1])
            body, status = body[start : int(requested[2] or size) + 1], 206
            headers["Content_Range"] = f"bytes {start}-{start + len(body) - 1}/{size}"
        if self.command == "GET":
            if name in self.server.cut:
                self.server.cut.remove(name)
                headers["Content_Length"], body = len(body), body[: len(body) // 2]
            self.server.sent[name] = self.server.sent.get(name, 0) + len(body)
        self.send_body(body, status, **headers)

    def send_opus_index(self, query):
        source, target = sorted(query[key][0] for key in ("source", "target"))
        common = {"source": source, "target": target, "version": "v1", "preprocessing": query["preprocessing"][0]}
        corpora = [
            common | {"corpus": name.split("/")[0], "size": len(body), "url": f"{self.server.url}/zips/{name}"}
            for name, body in self.server.zips.items()
            if name.endswith(f"/{source}-{target}.txt.zip")
        ]
        monolingual = common | {"corpus": "Wiki", "target": "", "size": "", "url": f"{self.server.url}/zips/none"}
        self.send_body({"corpora": [*corpora, monolingual]})

    def do_GET(self):
        address = urlsplit(self.path)
        self.server.requests.append(address.path)
        if failure := self.server.get_failure(len(self.server.requests) - 1):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return self.send_body({"error": "Injected failure"}, failure[0], **failure[1])
        if address.path == "/":
            return self.send_body({})
        if address.path == "/opusapi":
            return self.send_opus_index(parse_qs(address.query))
        if address.path.startswith("/zips/"):
            return self.send_file(address.path[6:], self.server.zips[address.path[6:]])
        route = r"/(?:api/(?:datasets|models)/|datasets/)?([^/]+/[^/]+)(?:/([^/]+))?(?:/([^/]+))?/?(.*)"
        repo, action, revision, path = (unquote(part or "") for part in re.fullmatch(route, address.path).groups())
        commit = self.server.branches.get((repo, revision or "main"), revision)
        if not any(name == repo for name, _ in self.server.repos):
            return self.send_body({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        if repo in self.server.gated and action in ("resolve", "auth-check"):
            return self.send_body({"error": "Access is restricted"}, 401, X_Error_Code="GatedRepo")
        if action == "auth-check":
            return self.send_body({})
        if (files := self.server.repos.get((repo, commit))) is None:
            return self.send_body({"error": "Revision not found"}, 404, X_Error_Code="RevisionNotFound")
        if action == "resolve" and path in files:
            return self.send_file(
                f"{repo}/{path}", files[path], ETag=f'"{compute_sha1(files[path])}"', X_Repo_Commit=commit
            )
        if action in ("", "revision"):
            return self.send_body({"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        directories = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
        entries = [
            {"type": "directory", "path": name, "oid": compute_sha1(name), "size": 0} for name in sorted(directories)
        ]
        entries += [
            {"type": "file", "path": name, "oid": compute_sha1(body), "size": len(body)} for name, body in files.items()
        ]
        if action == "paths-info":
            requested = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.send_body([entry for entry in entries if entry["path"] in requested])
        if action == "tree" and (not path or path in directories):
            pattern = re.escape(f"{path}/".lstrip("/")) + (
                ".+" if "recursive=true" in address.query.lower() else "[^/]+"
            )
            return self.send_body([entry for entry in entries if re.fullmatch(pattern, entry["path"])])
        return self.send_body({"error": "Entry not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    do_HEAD = do_POST = do_GET


@contextmanager
def serve_mock_hub(monkeypatch, directory):
    """The server, with the clients pointed at it and their caches in `directory`. Any other host is refused."""
    import datasets
    from huggingface_hub import HfFileSystem, constants, hf_api

    server, getaddrinfo = Server(), socket.getaddrinfo

    def resolve_loopback_only(host, *rest, **options):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return getaddrinfo(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
    for name in ("AFRISLM_MIRROR", "HF_TOKEN", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
    settings = {
        constants: {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(directory / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        },
        hf_api.api: {"endpoint": server.url},
        datasets.config: {
            "HF_ENDPOINT": server.url,
            "HUB_DATASETS_URL": server.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
            "HF_DATASETS_CACHE": directory / "datasets",
            "HF_HUB_OFFLINE": False,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,  # these two go to hosts of their own
            "USE_PARQUET_EXPORT": False,
        },
    }
    for owner, values in settings.items():
        for name, value in values.items():
            monkeypatch.setattr(owner, name, value)
    HfFileSystem.clear_instance_cache()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        HfFileSystem.clear_instance_cache()
