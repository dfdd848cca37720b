"""A real small model, for the tests that are opt-in.

They run only if TRANSFORMERS names the `transformers` command, of an environment that has
`transformers[serving]` and torch. That command downloads the model, and serves it on loopback.
"""

import os
import subprocess
from contextlib import contextmanager, suppress

import openai
import pytest

from support.processes import wait_until
from support.servers import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}

OPT_IN = [
    pytest.mark.skipif("TRANSFORMERS" not in os.environ, reason="it is opt-in"),
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:.*is not whole"),
]


@contextmanager
def model_served():
    """Serve the model, and give the arguments by which an OpenAI client reaches it."""
    port = free_port()
    address = {"base_url": f"http://127.0.0.1:{port}/v1", "api_key": "none"}

    def is_up():
        assert server.poll() is None
        with suppress(openai.APIConnectionError):
            return openai.OpenAI(max_retries=0, **address).get(
                f"http://127.0.0.1:{port}/health", cast_to=object
            )

    command = [
        os.environ["TRANSFORMERS"],
        "serve",
        MODEL,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen(command, env=os.environ | QUIET) as server:
        try:
            wait_until(is_up, 600)
            yield address
        finally:
            server.terminate()
