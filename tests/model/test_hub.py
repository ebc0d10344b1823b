"""Hub names, through the real client and a stand-in for the hub on loopback."""

import hashlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading
import urllib.parse

import pytest

from agent_rl.model import load_pretrained
from tests.checkpoints import reference_model

pytestmark = pytest.mark.slow

COMMIT = "c" * 40
# huggingface_hub reads its address and its cache's when it is imported, hence a process of its own.
CLIENT = """
import json, sys
from agent_rl.errors import UsageError
from agent_rl.model import locate
for line in sys.stdin:
    try:
        print(locate(*json.loads(line)), flush=True)
    except UsageError as error:
        print(error, flush=True)
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.urlsplit(self.path).path
        match = re.fullmatch(r"(/api/models)?/lab/([^/]+)(?:/(\w+)/[^/]+/?(.*))?", path)
        api, name, route, file = match.groups() if match else (None,) * 4
        if hub.down:
            return self.answer(503)
        if name not in hub.models:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        files = hub.models[name]
        if route == "tree":
            tree = [
                {"type": "file", "path": f, "size": len(files[f]), "oid": digest(files[f])} for f in files
            ]
            return self.answer(200, json.dumps(tree).encode())
        if api:
            info = {"id": f"lab/{name}", "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
            return self.answer(200, json.dumps(info).encode())
        if name == "gated":
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            hub.downloads.append(file)
        self.answer(200, files[file], {"X-Repo-Commit": COMMIT, "ETag": f'"{digest(files[file])}"'})

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture(scope="module")
def running_hub(checkpoint_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    reference_model(checkpoint_of("llama")).save_pretrained(folder, max_shard_size="80KB")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    hub.models = {
        "small": files | {"consolidated.safetensors": b"other", "tokenizer.json": b"{}"},
        "planned": files,
        "gated": files,
        "experts": files | {"config.json": b'{"model_type": "mixtral"}'},
        "pickled": {"config.json": files["config.json"], "pytorch_model.bin": b"other"},
        "gguf": {"model.gguf": b"other"},
    }
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path_factory.mktemp("cache")),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
        "no_proxy": "127.0.0.1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with hub, subprocess.Popen([sys.executable, "-c", CLIENT], env=environment, **pipes) as client:

        def locate(*arguments):
            print(json.dumps(arguments), file=client.stdin, flush=True)
            return client.stdout.readline().strip()

        hub.locate = locate
        yield hub
        hub.shutdown()


@pytest.fixture
def hub(running_hub):
    running_hub.down, running_hub.downloads = False, []
    return running_hub


def test_only_what_is_needed_is_downloaded_once_and_then_serves_without_the_hub(hub):
    folder = hub.locate("lab/small")
    assert load_pretrained(folder).architecture.layers == 3
    assert hub.locate("lab/small") == folder
    assert sorted(hub.downloads) == sorted(hub.models["small"].keys() - {"consolidated.safetensors"})
    hub.down = True
    assert hub.locate("lab/small") == folder


def test_a_cached_config_is_not_taken_for_a_model(hub):
    assert hub.locate("lab/planned", False).endswith(COMMIT)
    assert sorted(hub.downloads) == ["config.json", "generation_config.json"]
    hub.down = True
    assert "downloading it failed" in hub.locate("lab/planned")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lab/absent", "neither a folder nor a model.*Check the spelling"),
        ("lab/gated", "is gated. Accept its licence.*hf auth login"),
        ("lab/experts", "lab/experts: The model_type 'mixtral'"),
        ("lab/pickled", "only .bin weights"),
        ("lab/gguf", "has no config.json"),
    ],
)
def test_an_unusable_model_is_refused_before_its_weights_arrive(name, cause, hub):
    assert re.search(cause, hub.locate(name))
    assert set(hub.downloads) <= {"config.json"}
