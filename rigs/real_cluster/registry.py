"""The pulling half of a container registry, over the folders that `buildah push dir:` writes.

Usage: registry.py FOLDER HOST PORT. Every tag of a repository names its one image.
"""

import hashlib
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_REQUEST = re.compile(r"/v2/([a-z]+(?:/[a-z]+)?)/(?:manifests/|blobs/sha256:([0-9a-f]{64}))")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        request = _REQUEST.match(self.path)
        path = request and Path(sys.argv[1], request[1], request[2] or "manifest.json")
        if not path or not path.exists():
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(path.stat().st_size))
        if not request[2]:
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            self.send_header("Docker-Content-Digest", f"sha256:{digest}")
            self.send_header("Content-Type", "application/vnd.oci.image.manifest.v1+json")
        self.end_headers()
        if self.command == "GET":
            with path.open("rb") as file:
                self.connection.sendfile(file)

    do_HEAD = do_GET


if __name__ == "__main__":
    with ThreadingHTTPServer((sys.argv[2], int(sys.argv[3])), Handler) as server:
        print("Serving", flush=True)
        server.serve_forever()
