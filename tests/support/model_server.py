"""A scripted server on loopback that speaks OpenAI's Chat Completions API.

It refuses the requests that real providers refuse.
"""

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
    error: dict = field(default_factory=lambda: {"message": "as scripted"})


@dataclass
class Raw:
    """A response with status 200: this body or, if a stream is asked for, these chunks."""

    body: dict | None = None
    chunks: list | None = None


def chunk(ending=None, **delta):
    return _envelope(
        "chat.completion.chunk", [{"index": 0, "delta": delta, "finish_reason": ending}]
    )


def problem_with(request, extras=()):
    """Say why a real provider would refuse the request. It knows of these `extras` in a reply."""
    open = set()
    for message in request["messages"]:
        made = message.get("tool_calls", ())
        if message["role"] == "tool":
            if message["tool_call_id"] not in open:
                return "a tool message must answer a call of the message before"
            open.remove(message["tool_call_id"])
        elif open:
            return "each tool call must be followed by a tool message"
        if message["role"] != "assistant":
            continue
        known = {"role", "content", "name", "refusal", "tool_calls", "id", "type", "function"}
        if unknown := {*message, *(key for it in made for key in it)} - known - {*extras}:
            return f"extra inputs are not permitted: {unknown}"
        if made == [] or not (made or message.get("content")):
            return "an assistant message must have either content or tool_calls"
        open = {it["id"] for it in made}
        if len(open) < len(made) or not all(open) or any(it["type"] != "function" for it in made):
            return "each tool call must have a type and an id of its own"
        for function in (it["function"] for it in made):
            if not re.fullmatch(r"[a-zA-Z0-9_-]+", function["name"]):
                return "a function's name does not match the pattern"
            try:
                json.loads(function["arguments"], parse_constant=int).keys()
            except (ValueError, AttributeError):
                return "a function's arguments must be a JSON object"
    if any(map(_lacks_items, request.get("tools", ()))):
        return "array schema missing items"
    return "each tool call must be followed by a tool message" if open else None


def _lacks_items(schema):
    if isinstance(schema, dict) and schema.get("type") == "array" and "items" not in schema:
        return True
    parts = schema.values() if isinstance(schema, dict) else schema
    return isinstance(schema, dict | list) and any(map(_lacks_items, parts))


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
        self.extras = ()  # Fields of its own, which it takes back.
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
        if problem := problem_with(request, self.server.extras):
            reply = Refusal(400, error={"message": problem, "type": "invalid_request_error"})
        else:
            reply = self.server.script(request["messages"], request.get("tools"))
        reply = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
        self.close_connection = True
        if isinstance(reply, Refusal):
            self._send(reply.status, {"error": reply.error}, reply.headers)
        elif isinstance(reply, Raw) and request.get("stream"):
            self._begin(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
            for each in reply.chunks:
                self._event(json.dumps(each))
            self._end_stream()
        elif isinstance(reply, Raw):
            self._send(200, reply.body, {})
        elif request.get("stream") and reply != Drop():
            self._stream(reply, request.get("stream_options", {}).get("include_usage"))
        elif not isinstance(reply, Drop):
            self._send(200, completion(reply), {})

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
        self._end_stream()

    def _end_stream(self):
        self._event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def _delta(self, delta, ending=None):
        self._event(json.dumps(chunk(ending, **delta)))

    def _event(self, text):
        data = f"data: {text}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


def completion(reply):
    message = {key: it for key, it in reply.items() if key != "finish_reason"}
    choice = {"index": 0, "message": message, "finish_reason": _ending(reply)}
    return _envelope("chat.completion", [choice]) | {"usage": USAGE}


def _envelope(kind, choices):
    return {"id": "reply", "object": kind, "created": 0, "model": "scripted", "choices": choices}


def _ending(reply):
    return reply.get("finish_reason") or ("tool_calls" if reply.get("tool_calls") else "stop")
