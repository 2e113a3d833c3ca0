"""Models from a small hub on this machine, which can break in the ways that the real one does."""

import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import torch
import toys
from huggingface_hub import constants, file_download
from test_adapters import trained
from test_sources import SECRET, edit

import paredown
from paredown import ParedownError
from paredown.checkpoint import fetching
from paredown.checkpoint.source import Source

CHUNK = 4096
WEIGHTS = "model.safetensors"
DOWNLOAD = f"""
from huggingface_hub import constants
constants.DOWNLOAD_CHUNK_SIZE = {CHUNK}
from paredown.checkpoint.locating import locate
locate("own/toy").weight_files()
"""


def sha1(text):
    return hashlib.sha1(text.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """A revision of a repository is the folder root/owner/name/revision."""

    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[1:]
        if len(parts) < 4 or not (repository := hub.root / parts[0] / parts[1]).is_dir():
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if not (folder := next((f for f in repository.iterdir() if parts[3] in (f.name, sha1(f.name))), None)):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files, commit = sorted(folder.iterdir()), sha1(folder.name)
        if parts[2] == "revision":
            siblings = [{"rfilename": file.name} for file in files]
            return self.answer(200, {}, json.dumps({"id": parts[1], "sha": commit, "siblings": siblings}).encode())
        if parts[2] == "tree":
            tree = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": sha1(f.name)} for f in files]
            return self.answer(200, {}, json.dumps(tree).encode())
        if hub.gated and self.headers.get("Authorization") != f"Bearer {SECRET}":
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if not (file := folder / parts[4]).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.send_file(file, commit)

    do_HEAD = do_GET

    def send_file(self, file, commit):
        hub, content, large = self.server, file.read_bytes(), file.suffix in (".safetensors", ".bin")
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        headers = {"X-Repo-Commit": commit, "ETag": (hashlib.sha256 if large else hashlib.sha1)(content).hexdigest()}
        headers |= {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if start else {}
        if not large or self.command == "HEAD":
            return self.answer(200, headers, content)
        hub.requests.append((file.name, start))
        self.answer(206 if start else 200, headers, content[start:], hub.sends(start))
        return hub.stalled.wait()

    def answer(self, status, headers, body=b"", most=None):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body[:most] * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tokenizer, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.cache, server.url = (
        tmp_path / "hub",
        tmp_path / "cache",
        f"http://127.0.0.1:{server.server_port}",
    )
    server.gated, server.requests, server.stalled = False, [], threading.Event()
    server.sends = lambda start: None  # how many bytes of a large file, before the connection breaks
    server.model, server.folder = toys.make_llama(), server.root / "own" / "toy" / "main"
    toys.save(server.model, tokenizer, server.folder)
    server.stalled.set()
    settings = {"ENDPOINT": server.url, "HF_HUB_CACHE": str(server.cache), "DOWNLOAD_CHUNK_SIZE": CHUNK}
    settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}"}
    settings |= {"HF_HUB_OFFLINE": False, "HF_XET_HIGH_PERFORMANCE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": False}
    for key, value in settings.items():
        monkeypatch.setattr(constants, key, value)
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.stalled.set()
    stop(server)


def stop(hub):
    hub.shutdown()
    hub.server_close()


def refusal(hub, name="own/toy"):
    with pytest.raises(ParedownError) as raised:
        paredown.load(name)
    assert not any(word in str(raised.value) for word in (str(hub.root.parent), "hf_other", SECRET))
    return str(raised.value)


def test_only_one_format_is_downloaded_and_only_when_it_is_needed(hub):
    torch.save(hub.model.state_dict(), hub.folder / "pytorch_model.bin")
    edit(hub.folder / "config.json", dtype="float16")
    source = Source("own/toy")
    assert source.tokenizer.chat_template == toys.TEMPLATE and not hub.requests
    assert toys.same_weights(source.model, hub.model) and source.dtype == torch.float32
    assert toys.same_weights(paredown.load("own/toy"), hub.model) and hub.requests == [(WEIGHTS, 0)]


def test_shards_are_downloaded_and_a_missing_one_is_named(hub):
    (hub.folder / WEIGHTS).unlink()
    hub.model.save_pretrained(hub.folder, max_shard_size="100KB")
    last = max(hub.folder.glob("*.safetensors"))
    moved = last.rename(hub.root / "away")
    assert f"such as {last.name}" in refusal(hub) and not hub.requests
    moved.rename(last)
    assert toys.same_weights(paredown.load("own/toy"), hub.model)


def test_a_download_goes_on_after_each_broken_connection(hub):
    hub.sends = lambda start: 20 * CHUNK
    assert toys.same_weights(paredown.load("own/toy"), hub.model)
    assert [start for _, start in hub.requests] == list(range(0, (hub.folder / WEIGHTS).stat().st_size, 20 * CHUNK))


def test_a_download_that_gave_up_goes_on_in_the_next_run(hub):
    hub.sends = lambda start: 0 if start else 10 * CHUNK
    assert "cannot be reached" in refusal(hub)
    hub.sends, hub.requests = lambda start: None, []
    assert toys.same_weights(paredown.load("own/toy"), hub.model) and hub.requests == [(WEIGHTS, 10 * CHUNK)]


def test_a_killed_download_from_hf_endpoint_goes_on(hub):
    hub.sends = lambda start: 10 * CHUNK
    hub.stalled.clear()
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(hub.cache), "HF_HUB_OFFLINE": "0"}
    settings["HF_XET_HIGH_PERFORMANCE"] = "0"  # importing lm-eval sets it for all child processes
    with subprocess.Popen([sys.executable, "-c", DOWNLOAD], env=os.environ | settings) as process:
        while process.poll() is None and not (hub.requests and any(f.stat().st_size for f in partials(hub))):
            time.sleep(0.05)
        process.kill()
    hub.sends, kept = lambda start: None, partials(hub)[0].stat().st_size
    hub.stalled.set()
    assert toys.same_weights(paredown.load("own/toy"), hub.model)
    assert hub.requests == [(WEIGHTS, 0), (WEIGHTS, kept)] and not partials(hub)


def partials(hub):
    return list(hub.cache.rglob("*.incomplete"))


def test_a_damaged_part_is_noticed_and_not_kept(hub):
    hub.sends = lambda start: 0 if start else 10 * CHUNK
    refusal(hub)
    partials(hub)[0].write_bytes(bytes(10 * CHUNK))
    hub.sends = lambda start: None
    assert "arrived damaged" in refusal(hub)
    assert toys.same_weights(paredown.load("own/toy"), hub.model)


def test_a_gated_model_needs_a_token(hub, monkeypatch):
    hub.gated = True
    assert "own/toy is gated" in refusal(hub)
    monkeypatch.setenv("HF_TOKEN", SECRET)
    assert toys.same_weights(paredown.load("own/toy"), hub.model)


@pytest.mark.parametrize(("status", "fix"), [(403, "HF_TOKEN"), (503, "Try again later")])
def test_a_hub_that_refuses_or_is_down_is_quoted(status, fix, hub, monkeypatch):
    monkeypatch.setattr(Handler, "do_GET", lambda self: self.answer(status, {}))
    found = refusal(hub)
    assert f"answered with HTTP {status}" in found and fix in found


@pytest.mark.parametrize("name", ["own/absent", "models/own/absent", "my model"])
def test_an_unknown_name_is_explained(name, hub):
    assert "has none of that name" in refusal(hub, name)


def test_a_repository_of_gguf_files_is_recognised(hub):
    (hub.folder / WEIGHTS).rename(hub.folder / "toy.Q4_0.gguf")
    assert "GGUF format" in refusal(hub)


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("cached", ["nothing", "config", "tokenizer", "all"])
def test_without_a_network_only_a_whole_cached_copy_is_used(cached, offline, hub, monkeypatch):
    if cached != "nothing":
        getattr(Source("own/toy"), {"config": "name", "tokenizer": "tokenizer", "all": "model"}[cached])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    stop(hub)
    if cached == "all":
        assert toys.same_weights(paredown.load("own/toy"), hub.model) and Source("own/toy").tokenizer
    else:
        assert ("HF_HUB_OFFLINE forbids" if offline else "the hub at 127.0.0.1 cannot be reached") in refusal(hub)


def test_a_disk_that_is_too_small_is_noticed_before_the_download(hub, monkeypatch):
    assert Source("own/toy").tokenizer
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "too full for own/toy" in refusal(hub) and not hub.requests


def test_a_disk_that_fills_meanwhile_loses_nothing(hub, monkeypatch):
    def fill(url, stream, **settings):
        stream.write((hub.folder / WEIGHTS).read_bytes()[:CHUNK])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(fetching, "http_get", fill)
        assert "too full for own/toy" in refusal(hub)
    assert toys.same_weights(paredown.load("own/toy"), hub.model) and hub.requests == [(WEIGHTS, CHUNK)]


def test_an_adapter_takes_its_base_at_the_revision_that_it_names(hub, tokenizer):
    older, folder = toys.make_llama(seed=1), hub.root / "own" / "adapter" / "main"
    toys.save(older, tokenizer, hub.folder.with_name("v1"))
    adapted = trained(older, folder)
    edit(folder / "adapter_config.json", base_model_name_or_path="own/toy", revision="v1")
    torch.testing.assert_close(paredown.load("own/adapter").state_dict(), adapted.merge_and_unload().state_dict())
    edit(folder / "adapter_config.json", revision="v2")
    assert "own/toy at the revision v2 cannot be found" in refusal(hub, folder)


def test_an_adapter_from_the_hub_cannot_take_a_private_model_as_its_base(hub):
    trained(toys.make_llama(), folder := hub.root / "own" / "adapter" / "main")
    edit(folder / "adapter_config.json", base_model_name_or_path=str(hub.folder))
    assert "its base main cannot be found" in refusal(hub, "own/adapter")
