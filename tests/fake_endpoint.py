"""An OpenAI-compatible server on loopback whose every answer a test decides."""

import contextlib
import http.server
import json
import threading


def completion(content, finish_reason="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}


class FakeEndpoint(http.server.ThreadingHTTPServer):
    """`answer(request)` gives a body, or (status, body[, headers]), or None to drop the connection."""

    request_queue_size = 128

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.requests, self.keys = answer, [], []
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def hang(self, request=None):
        self.closing.wait()

    def handle_error(self, request, client_address):
        """Clients hang up."""

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request)
        self.server.keys.append(self.headers["authorization"])
        answer = self.server.answer(request)
        if answer is None:
            return
        status, body, headers = (*answer, {})[:3] if isinstance(answer, tuple) else (200, answer, {})
        self.send_response(status)
        for name, value in {"content-type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            for piece in [json.dumps(body)] if isinstance(body, dict) else body:
                self.wfile.write(piece.encode())

    def log_message(self, *_):
        pass
