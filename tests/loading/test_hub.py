"""The Hub's client against a stand-in for the Hub on the loopback address."""

import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest

from tests.support import tiny

COMMIT = "a" * 40
PRELUDE = """
import shutil, sys, time, tts_jax
from huggingface_hub import constants
from tts_jax.loading.source import Source
time.sleep = lambda seconds: None  # Between the client's retries.

def show(function, *arguments):
    try:
        print(function(*arguments))
    except tts_jax.CheckpointError as error:
        print(error)

def fetch(name):
    source = Source.find(name)
    source.fetch(["model.safetensors", "other.safetensors"])
    return source.has("other.safetensors")
"""


class Hub(http.server.ThreadingHTTPServer):
    """Every repository has the same `files`. Its name says how it fails, unless `state` does for all."""

    def __init__(self, files, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.cache, self.state, self.closing = files, cache, "", threading.Event()

    def run(self, script, **variables):
        """In a new process, since the client reads its settings once."""
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HUB_CACHE": str(self.cache)}
        own |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_OFFLINE": "0", **variables}
        command = [sys.executable, "-c", PRELUDE + script]
        done = subprocess.run(command, env=os.environ | own, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines(), done.stderr


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, name = self.path + self.server.state, self.path.partition("?")[0].split("/")[-1]
        files = {"model.gguf": b"GGUF"} if "/gguf" in path else self.server.files
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if "/silent" in path:
            self.server.closing.wait()
        elif "/busy" in path:
            self.reply(429, b"", {})
        elif "/typo" in path:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif name == "v9":
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files]
            self.reply(200, json.dumps(tree).encode(), {})
        elif path.startswith("/api/"):
            self.reply(200, json.dumps({"id": "org/model", "sha": COMMIT}).encode(), {})
        elif "/gated" in path:
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            sent = 3 if "/broken" in path and name.endswith(".safetensors") else None
            self.reply(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": digests[name]}, sent)

    do_HEAD = do_GET

    def reply(self, status, body, headers, sent=None):
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body[:sent] if self.command == "GET" else b"")


@pytest.fixture
def hub(tmp_path):
    folder = tiny.save(tiny.model(), tmp_path / "files", max_shard_size="30KB")
    tiny.edit_json(folder / "config.json", auto_map={"AutoModel": "custom.Custom"})
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with Hub(files | {"other.safetensors": b"unwanted", "custom.py": b"..."}, tmp_path / "cache") as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_each_refusal_and_a_broken_download_are_explained(hub):
    causes = {
        "org/crowded": "of disk",
        "org/typo": "org/typo was not found",
        "org/gated": "org/gated is gated",
        "org/model@v9": "no revision 'v9'",
        "a b": "neither a folder nor a Hub id",
        "org/busy": "too many requests",
        "org/gguf": "GGUF is not supported",
        "org/broken": "cannot download org/broken",
        "org/model@main": "True",
    }
    lines, log = hub.run(f"""
usage = shutil.disk_usage
for name in {[*causes]}:
    shutil.disk_usage = lambda path: usage(path)._replace(free=3 if "crowded" in name else 10**9)
    show(fetch, name)
""")
    for line, cause in zip(lines, causes.values(), strict=True):
        assert cause in line
    assert not list(hub.cache.glob("*crowded/**/*.safetensors"))
    assert "No files matched" not in log


def test_a_timeout_that_means_no_limit_still_downloads(hub):
    assert hub.run("show(fetch, 'org/model')", HF_HUB_ETAG_TIMEOUT="1500000000")[0] == ["True"]


def test_a_hub_that_is_silent_busy_or_gone_leaves_the_cache_in_use(hub):
    hub.run("fetch('org/model'); Source.find('org/configs')")
    # Other tools fill the cache without its list of files.
    shutil.copytree(hub.cache / "models--org--model", foreign := hub.cache / "models--org--foreign", True)
    shutil.rmtree(foreign / "trees")
    names = ["org/model", f"org/model@{COMMIT}", "org/configs", "org/another"]
    script = f"""
show(lambda: Source.find("org/foreign").commit)
constants.HF_HUB_DOWNLOAD_TIMEOUT = 0.5
for name in {names}:
    show(fetch, name)
"""
    for hub.state, cause in [("/silent", "does not answer"), ("/busy", "too many"), ("", "cannot reach")]:
        if not hub.state:
            hub.shutdown()
            hub.socket.close()
        lines, log = hub.run(script, HF_HUB_DOWNLOAD_TIMEOUT="9999", HF_HUB_ETAG_TIMEOUT="9999")
        assert lines[:3] == [COMMIT, "True", "True"]
        assert [cause in line for line in lines[3:]] == [True, True]
        assert ("the cached copy of org/model is used" in log) == (hub.state == "/silent")


def test_auto_and_export_go_on_without_what_cannot_be_had(hub, target, tmp_path):
    lines, log = hub.run(f"""
import os, pathlib
from tts_jax.loading import adapters
from tts_jax.options import EngineOptions
from tts_jax.loading import defaults
from tts_jax.loading.pair import Pair

def pair(partner):
    defaults.PARTNERS[{str(target).lower()!r}] = partner
    return Pair(EngineOptions(model={str(target)!r}), {{}}, on_cpu=True)

print(*(pair(f"org/{{name}}").drafter_name for name in ("gated", "typo", "broken", "model")))
constants.HF_HUB_OFFLINE = True
print(pair("org/another").drafter_name, len(tts_jax.load_model("org/model")[1]))

os.chdir({str(tmp_path)!r})
whole, trains = pair("org/model"), tts_jax.FullWeights()
manifest = adapters.Manifest.describe(trains, whole.target, whole.drafter)
tensors = whole.drafter.tensors("float32")
adapters.save(pathlib.Path("adapter"), tensors, manifest, whole.drafter.model.packing)
tts_jax.export("org/model", "adapter", "offline")
constants.HF_HUB_OFFLINE = False
tts_jax.export("org/model", "adapter", "online")
""")
    assert lines == ["memory memory memory org/model", "memory 9"]
    assert "Drafting with memory in place of org/gated: org/gated is gated" in log
    assert not list(hub.cache.glob("**/other.safetensors"))
    assert "The code of org/model (custom.py) cannot be downloaded" in log
    for name, has_code in (("offline", False), ("online", True)):
        assert (tmp_path / name / "custom.py").exists() == has_code
        assert ("auto_map" in (tmp_path / name / "config.json").read_text()) == has_code
