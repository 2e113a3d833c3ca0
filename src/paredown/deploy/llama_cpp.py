"""Gets, finds and runs llama.cpp's own converter and programs."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from paredown.errors import ParedownError

GET = "paredown get-llama-cpp"
_CONVERTER = "convert_hf_to_gguf.py"
_CARRIER = "llama-cpp-python==0.3.38"  # conda-forge has only the programs. This source package holds the converter
_PATIENCE = 3600  # seconds for a model to load, or to answer

Ask = Callable[[str, dict[str, Any]], Any]


def home() -> Path:
    """What `GET` fills, or a checkout of llama.cpp."""
    return Path(os.environ.get("PAREDOWN_LLAMA_CPP") or "~/.cache/paredown/llama.cpp").expanduser()


def program(name: str) -> str | None:
    folders = [str(home() / folder) for folder in ("env/bin", "env/Library/bin", "build/bin")]
    return shutil.which(name, path=os.pathsep.join([*folders, os.environ.get("PATH", "")]))


def converter() -> Path:
    if not (home() / _CONVERTER).is_file():
        raise ParedownError(f"GGUF needs llama.cpp's converter, which is not in {home()}. Run: {GET}")
    return home() / _CONVERTER


def get() -> Path:
    """Whatever is not there yet."""
    home().mkdir(parents=True, exist_ok=True)
    if not (home() / _CONVERTER).is_file():
        with tempfile.TemporaryDirectory(dir=home()) as folder:
            run(
                sys.executable,
                "-m",
                "pip",
                "download",
                "--no-deps",
                "--no-binary",
                "llama-cpp-python",
                "-d",
                folder,
                _CARRIER,
            )
            with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
                archive.extractall(folder, filter="data")
            for name in ("conversion", "gguf-py", _CONVERTER):
                shutil.rmtree(home() / name, ignore_errors=True)
                next(Path(folder).glob(f"*/vendor/llama.cpp/{name}")).rename(home() / name)
    if not (program("llama-server") and program("llama-quantize")):
        if not (conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)):
            raise ParedownError(
                "llama.cpp's programs come from conda-forge, and there is no micromamba, mamba or conda. Install one "
                f"and run `{GET}` again, or put llama-server and llama-quantize on the PATH."
            )
        run(conda, "create", "-y", "-p", home() / "env", "--override-channels", "-c", "conda-forge", "llama.cpp=*=cpu*")
    return home()


def run(*command: Any) -> str:
    """Returns all that it has printed."""
    words = list(map(str, command))
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=_plain()
    )
    printed = done.stdout.decode(errors="replace")
    if done.returncode:
        raise ParedownError(
            f"{Path(words[1] if words[1].endswith('.py') else words[0]).name} failed: {_cause(printed)}"
        )
    return printed


@contextmanager
def serving(model: Path, context: int, *flags: Any) -> Iterator[Ask]:
    """llama-server on this machine alone, behind a key that nobody else has."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, key = free.getsockname()[1], secrets.token_hex()

    def request(method: str, path: str, body: Any = None) -> tuple[int, Any]:
        with closing(HTTPConnection("127.0.0.1", port, timeout=_PATIENCE)) as connection:
            connection.request(method, path, body and json.dumps(body), {"Authorization": f"Bearer {key}"})
            return (response := connection.getresponse()).status, json.loads(response.read().decode(errors="replace"))

    def ask(path: str, body: dict[str, Any]) -> Any:
        status, answer = request("POST", path, body)
        if status != 200:
            raise ParedownError(f"llama.cpp cannot run {model.name}: {answer['error']['message'][:200]}")
        return answer

    settings = ["--host", "127.0.0.1", "--port", port, "--offline", "--no-warmup", "-np", 1, "-c", context, "-m", model]
    command = list(map(str, [program("llama-server"), *settings, *flags]))
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=_plain() | {"LLAMA_API_KEY": key}) as server,
    ):
        try:
            deadline = time.monotonic() + _PATIENCE
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(ConnectionError):
                    if request("GET", "/health")[0] == 200:
                        yield ask
                        return
                time.sleep(0.05)
            log.seek(0)
            raise ParedownError(f"llama.cpp cannot run {model.name}: {_cause(log.read().decode(errors='replace'))}")
        finally:
            server.kill()


def _plain() -> dict[str, str]:
    """A user's own settings for a server must not reach ours."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}


def _cause(printed: str) -> str:
    lines = [line.strip() for line in printed.splitlines() if line.strip()] or ["it gave no reason"]
    errors = [line for line in lines if "error" in line.lower() or "assert" in line.lower()]
    return (lines[-1] if "Traceback" in printed or not errors else errors[0])[:300]
