"""A real Ollama server of the test's own: on loopback, with its cloud off, and with a home that starts empty."""

import os
import socket
import subprocess
from contextlib import contextmanager

import httpx

from tests.support.commands import eventually
from tests.support.tools import output_of, require


class Ollama:
    def __init__(self, env):
        self._env = env
        self._client = httpx.Client(base_url=f"http://{env['OLLAMA_HOST']}/api", timeout=300, trust_env=False)

    def is_up(self):
        try:
            return self._client.get("version").is_success
        except httpx.TransportError:
            return False

    def create(self, name, folder):
        output_of("ollama", "create", name, cwd=folder, env=self._env)

    def post(self, path, **request):
        return self._client.post(path, json=request)

    def chat(self, name, messages, **request):
        options = {"temperature": 0, "num_thread": 1, "num_predict": 1, "num_ctx": 512} | request.pop("options", {})
        response = self.post("chat", model=name, messages=messages, stream=False, options=options, **request)
        assert response.is_success, response.text
        return response.json()

    def prompt(self, name, messages, **request):
        """The text that Ollama would give the model."""
        return self.chat(name, messages, _debug_render_only=True, **request)["_debug_info"]["rendered_template"]


@contextmanager
def serving(home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    with (
        (home / "log.txt").open("w") as log,
        subprocess.Popen([require("ollama"), "serve"], env=env, stdout=log, stderr=log) as server,
    ):
        try:
            ollama = Ollama(env)
            eventually(lambda: ollama.is_up() or server.poll() is not None)
            assert server.poll() is None, (home / "log.txt").read_text()
            yield ollama
        finally:
            server.terminate()
