"""An image registry on loopback, from which real engines can pull."""

import gzip
import hashlib
import json
import platform
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.containers import root_archive

_OCI = "application/vnd.oci.image"


def _digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


@cache
def _layer():
    return gzip.compress(root_archive(), 1)


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {"/v2/": b"{}"}
        self.requests = []
        self.before_layer = lambda: None

    def publish(self, name):
        """The image without Python, under a name that its variable IMAGE also holds."""

        def blob(kind, content):
            self.files[f"/v2/{name}/blobs/{_digest(content)}"] = content
            return {"mediaType": f"{_OCI}.{kind}", "digest": _digest(content), "size": len(content)}

        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {"Env": ["PATH=/usr/bin", f"IMAGE={name}"]},
            "rootfs": {"type": "layers", "diff_ids": [_digest(root_archive())]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{_OCI}.manifest.v1+json",
            "config": blob("config.v1+json", json.dumps(config).encode()),
            "layers": [blob("layer.v1.tar+gzip", _layer())],
        }
        self.files[f"/v2/{name}/manifests/1"] = json.dumps(manifest).encode()
        return f"127.0.0.1:{self.server_port}/{name}:1"

    def pulls(self, name):
        return self.requests.count(f"/v2/{name}/manifests/1")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        body = self.server.files.get(self.path, b"")
        if self.path.endswith(_digest(_layer())):
            self.server.before_layer()
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", f"{_OCI}.manifest.v1+json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_registry():
    with Registry() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
