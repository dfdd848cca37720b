"""A scripted server on loopback that speaks OpenAI's Chat Completions API."""

import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

USAGE = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}

_numbers = count()


@dataclass
class Refusal:
    status: int
    headers: dict = field(default_factory=dict)


@dataclass
class Drop:
    """The connection is cut: at once, or after these words of a stream."""

    words: str = ""


def calls(*named, **more):
    """A reply that calls tools: `calls(("add", {"a": 1}))`, or `calls(add={"a": 1})`."""
    functions = (
        {"name": name, "arguments": it if isinstance(it, str) else json.dumps(it)}
        for name, it in (*named, *more.items())
    )
    listed = [
        {"id": f"call_{next(_numbers)}", "type": "function", "function": it} for it in functions
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed}


class Script:
    """A model as a callable. A reply may be a function of the messages. The last one repeats."""

    def __init__(self, *replies):
        self.replies = list(replies)
        self.seen = []

    def __call__(self, messages, tools):
        self.seen.append(messages)
        self.tools = tools
        reply = self.replies.pop(0) if self.replies[1:] else self.replies[0]
        if isinstance(reply, Exception):
            raise reply
        return reply(messages) if callable(reply) else reply


class ModelServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = {"base_url": f"http://127.0.0.1:{self.server_port}/v1", "api_key": "none"}
        self.requests = []
        self.script = None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def will_say(self, *replies):
        self.script = Script(*replies)

    def handle_error(self, *_):
        """A client that has been cancelled hangs up."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request)
        reply = self.server.script(request["messages"], request.get("tools"))
        reply = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
        self.close_connection = True
        if isinstance(reply, Refusal):
            self._send(reply.status, {"error": {"message": "as scripted"}}, reply.headers)
        elif request.get("stream") and reply != Drop():
            self._stream(reply, request.get("stream_options", {}).get("include_usage"))
        elif not isinstance(reply, Drop):
            choice = {"index": 0, "message": reply, "finish_reason": _ending(reply)}
            self._send(200, _envelope("chat.completion", [choice]) | {"usage": USAGE}, {})

    def log_message(self, *_):
        pass

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()

    def _send(self, status, body, headers):
        data = json.dumps(body).encode()
        self._begin(
            status, headers | {"content-type": "application/json", "content-length": len(data)}
        )
        self.wfile.write(data)

    def _stream(self, reply, wants_usage):
        self._begin(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        text = reply.words if isinstance(reply, Drop) else reply["content"] or ""
        self._delta({"role": "assistant", "content": ""})
        for word in re.findall(r"\s*\S+", text):
            self._delta({"content": word})
        if isinstance(reply, Drop):
            return
        for index, call in enumerate(reply.get("tool_calls", ())):
            name, arguments = call["function"].values()
            self._delta(
                {
                    "tool_calls": [
                        call
                        | {"index": index, "function": {"name": name, "arguments": arguments[:3]}}
                    ]
                }
            )
            self._delta(
                {"tool_calls": [{"index": index, "function": {"arguments": arguments[3:]}}]}
            )
        self._delta({}, _ending(reply))
        if wants_usage:
            self._event(json.dumps(_envelope("chat.completion.chunk", []) | {"usage": USAGE}))
        self._event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def _delta(self, delta, ending=None):
        choice = {"index": 0, "delta": delta, "finish_reason": ending}
        self._event(json.dumps(_envelope("chat.completion.chunk", [choice])))

    def _event(self, text):
        data = f"data: {text}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


def _envelope(kind, choices):
    return {"id": "reply", "object": kind, "created": 0, "model": "scripted", "choices": choices}


def _ending(reply):
    return reply.get("finish_reason") or ("tool_calls" if reply.get("tool_calls") else "stop")
