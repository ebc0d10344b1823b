"""A stand-in for Cloud Storage's JSON API on loopback. It has no append, copy or rename."""

import base64
import email
import http.server
import itertools
import json
import re
import threading
import urllib.parse

import google_crc32c

BUCKET = "bucket"
_OBJECTS = re.compile(r"(?:/download|/upload)?/storage/v1/b/(?P<bucket>[^/]+)(?P<o>/o/?)?(?P<name>.*)")


class ObjectStore(http.server.ThreadingHTTPServer):
    """`objects` has each name's generation and bytes. Writes to names with `forbidden` in them fail."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.uploads, self.unsupported, self.forbidden = {}, {}, [], None
        self.numbers, self.lock = itertools.count(1), threading.Lock()
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients get killed."""

    def variables(self, home):
        """Points gcsfs, Google's client and TensorStore here, with no credentials and no look-up of any."""
        return {
            "HOME": str(home),
            "CLOUDSDK_CONFIG": str(home),
            "STORAGE_EMULATOR_HOST": f"http://{self.address}",
            "FSSPEC_GCS": json.dumps({"token": "anon"}),
            "GCSFS_NO_TELEMETRY": "1",  # It would ask the metadata server what machine this is.
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # That speaks gRPC.
            "NO_GCE_CHECK": "true",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self.address}",
            "TENSORSTORE_GCS_HTTP_VERSION": "v1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",  # With any token, TensorStore looks for no other.
        } | dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), self.address)

    def download(self, prefix, folder):
        for name, (_, data) in self.objects.items():
            if name.startswith(prefix) and not name.endswith("/"):
                path = folder / name.removeprefix(prefix)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
        return folder


def _error(status):
    return status, {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}, {}


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def respond(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            return
        url = urllib.parse.urlsplit(self.path)
        with self.server.lock:
            status, content, headers = self.route(url.path, dict(urllib.parse.parse_qsl(url.query)), body)
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), headers | {"Content-Type": "application/json"}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    def route(self, path, query, body):
        if path.startswith("/session/"):
            return self.continue_upload(path, body)
        if match := _OBJECTS.fullmatch(path):
            name = urllib.parse.unquote(match["name"])
            if match["bucket"] != BUCKET:
                return _error(404)
            if self.command == "GET" and not match["o"]:
                return 200, {"kind": "storage#bucket", "name": BUCKET}, {}
            if self.command == "GET":
                return self.read(name, query) if name else self.listing(query)
            if self.command == "DELETE":
                return (204, b"", {}) if self.server.objects.pop(name, None) else _error(404)
            if path.startswith("/upload/"):
                return self.upload(query, body)
        self.server.unsupported.append(f"{self.command} {path}")
        return _error(400)

    def describe(self, name):
        generation, data = self.server.objects[name]
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(data)),
            "generation": str(generation),
            "metageneration": "1",
            "crc32c": base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode(),
            **dict.fromkeys(("timeCreated", "updated"), "2025-01-01T00:00:00.000Z"),
        }

    def listing(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(self.server.objects):
            if name.startswith(prefix) and query.get("startOffset", "") <= name < query.get("endOffset", "~"):
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                else:
                    items.append(self.describe(name))
        found = {"items": items, "prefixes": sorted(folders)}
        return 200, {"kind": "storage#objects"} | {key: value for key, value in found.items() if value}, {}

    def read(self, name, query):
        if name not in self.server.objects:
            return _error(404)
        generation, data = self.server.objects[name]
        if query.get("ifGenerationMatch", str(generation)) != str(generation):
            return _error(412)
        if query.get("ifGenerationNotMatch") == str(generation):
            return 304, b"", {}
        if query.get("alt") != "media":
            return 200, self.describe(name), {}
        headers = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, headers
        first = int(span[1]) if span[1] else max(0, len(data) - int(span[2]))
        part = data[first : int(span[2]) + 1 if span[1] and span[2] else None]
        if not part:
            return _error(416)
        return 206, part, headers | {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"}

    def upload(self, query, body):
        if query["uploadType"] == "resumable":
            session = f"/session/{next(self.server.numbers)}"
            self.server.uploads[session] = (query | json.loads(body), bytearray())
            return 200, b"", {"Location": f"http://{self.server.address}{session}?uploadType=resumable"}
        if query["uploadType"] == "multipart":
            head = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            about, content = email.message_from_bytes(head + body.lstrip()).get_payload()
            query, body = query | json.loads(about.get_payload()), content.get_payload(decode=True)
        return self.store(query, body)

    def continue_upload(self, session, body):
        query, data = self.server.uploads[session]
        data += body
        if self.command == "DELETE" or self.headers.get("Content-Range", "").endswith("/*"):
            return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        return self.store(query, bytes(data))

    def store(self, query, data):
        name = query["name"]
        generation = str(self.server.objects.get(name, [0])[0])
        if self.server.forbidden and self.server.forbidden in name:
            return _error(403)
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412)
        self.server.objects[name] = (next(self.server.numbers), data)
        return 200, self.describe(name), {}
