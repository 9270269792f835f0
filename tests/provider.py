"""A loopback server that speaks Groq's chat protocol. It tests plumbing, never the quality of a model."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "groq:openai/gpt-oss-120b"


def refusal(status, code=None, message="Refused.", headers=None, **more):
    return status, {"error": {"message": message, "code": code, **more}}, headers or {}


def tokens_in(request):
    return len(json.dumps([request["messages"], request.get("tools"), request.get("response_format")])) // 4


def _answer(schema, request):
    """An instance of the schema whose prose is the conversation's own."""
    text = request["messages"][-1]["content"]
    numbers = [int(number) for number in re.findall(r"^\[(\d+)\] ", text, re.M)] or [1]
    asked = re.search(r"\] user: (.{1,200})(?:\s|$)", text)

    def value(node, name):
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        node = node.get("anyOf", [node])[0]
        match node.get("type"):
            case "object":
                return {key: value(child, key) for key, child in node.get("properties", {}).items()}
            case "array":
                return [value(node["items"], name)]
            case "integer":
                return numbers[0 if name == "first_message" else -1]
            case "boolean":
                return True
        prose = asked[1] if asked and name == "observation" else f"The {name.replace('_', ' ')} was plain."
        return node.get("enum", [prose])[0]

    return json.dumps(value(schema, ""))


def _message(request):
    if tools := request.get("tools"):
        tool = tools[0]["function"]
        function = {"name": tool["name"], "arguments": _answer(tool["parameters"], request)}
        return {"content": None, "tool_calls": [{"id": "call", "type": "function", "function": function}]}
    if form := request.get("response_format"):
        return {"content": _answer(form["json_schema"]["schema"], request)}
    return {"content": "I have sent a replacement."}


class Provider:
    """`script(number, request)` may return a `refusal`, text to answer with, or None for a sound answer.

    With `tpm` it meters tokens in a bucket that starts with `level` of them.
    """

    def __init__(self, script=None, latency=0.0, tpm=None, level=None):
        self.script, self.latency, self.tpm = script, latency, tpm
        self.requests, self.statuses, self.spent = [], [], 0
        self._level, self._filled_at = tpm if level is None else level, time.monotonic()
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {"GROQ_API_KEY": "test", "GROQ_API_BASE": url, "GROQ_BASE_URL": url}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *raised):
        self._server.shutdown()
        self._server.server_close()

    @property
    def sent(self):
        return "\n".join(
            message["content"] or "" for request in self.requests for message in request["messages"]
        )

    def respond(self, request):
        used = {"prompt_tokens": tokens_in(request), "completion_tokens": 100}
        used["total_tokens"] = sum(used.values())
        with self._lock:
            number = len(self.requests)
            self.requests.append(request)
            scripted, headers = self._meter(request, used) if self.tpm else (None, {})
        scripted = scripted or (self.script and self.script(number, request))
        if isinstance(scripted, tuple):
            self.statuses.append(scripted[0])
            return scripted[0], scripted[1], headers | scripted[2]
        time.sleep(self.latency)
        self.statuses.append(200)
        message = {"role": "assistant", **({"content": scripted} if scripted else _message(request))}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        return (
            200,
            {
                "id": f"r{number}",
                "object": "chat.completion",
                "created": 1,
                "model": request["model"],
                "choices": choices,
                "usage": used,
            },
            headers,
        )

    def _meter(self, request, used):
        now, needed, refused = (
            time.monotonic(),
            used["prompt_tokens"] + (request.get("max_tokens") or 0),
            None,
        )
        self._level, self._filled_at = (
            min(self.tpm, self._level + (now - self._filled_at) * self.tpm / 60),
            now,
        )
        if needed > self.tpm:
            refused = refusal(413, "rate_limit_exceeded", f"Limit {self.tpm}, Requested {needed}")
        elif needed > self._level:
            wait = (needed - self._level) * 60 / self.tpm
            refused = refusal(429, "rate_limit_exceeded", f"(TPM) Please try again in {wait:.2f}s.")
        else:
            self._level -= used["total_tokens"]
            self.spent += used["total_tokens"]
        return refused, {
            "x-ratelimit-limit-tokens": self.tpm,
            "x-ratelimit-remaining-tokens": max(0, int(self._level)),
        }


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        length = int(self.headers["content-length"])
        if len(body := self.rfile.read(length)) < length:
            return
        status, reply, headers = self.server.provider.respond(json.loads(body))
        data = json.dumps(reply).encode()
        try:
            self.send_response(status)
            for name, value in {
                "content-type": "application/json",
                "content-length": len(data),
                **headers,
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)
        except ConnectionError:
            self.close_connection = True  # Some tests kill the client mid-call.

    def log_message(self, *ignored):
        pass
