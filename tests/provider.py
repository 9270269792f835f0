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


def answer(schema, request):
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


def chat_message(request):
    if tools := request.get("tools"):
        tool = tools[0]["function"]
        function = {"name": tool["name"], "arguments": answer(tool["parameters"], request)}
        return {"content": None, "tool_calls": [{"id": "call", "type": "function", "function": function}]}
    if form := request.get("response_format"):
        return {"content": answer(form["json_schema"]["schema"], request)}
    return {"content": text_answer(request)}


def text_answer(request):
    _, is_spelt_out, schema = request["messages"][-1]["content"].rpartition("follows this schema: ")
    return answer(json.loads(schema), request) if is_spelt_out else "I have sent a replacement."


def nodes(schema):
    """A schema and all the schemas in it."""
    yield schema
    children = [*schema.get("properties", {}).values(), *schema.get("anyOf", [])]
    children += [*schema.get("$defs", {}).values(), *filter(None, [schema.get("items")])]
    for child in children:
        yield from nodes(child)


def strict_mode_objection(request):
    """What Groq's and OpenAI's strict mode would say against the request's schema, if anything."""
    described = (request.get("response_format") or {}).get("json_schema", {})
    for node in nodes(described["schema"]) if described.get("strict") else ():
        types = [branch.get("type") for branch in node.get("anyOf", [])]
        is_object = node.get("type") == "object"
        objections = {
            "every property must be required": is_object and node.get("required") != list(node["properties"]),
            "additionalProperties must be false": is_object and node.get("additionalProperties") is not False,
            "a branch has no type": None in types,
            "the branches overlap": {"integer", "number"} <= set(types) or types.count("object") > 1,
            "a keyword is not supported": node.keys() & {"uniqueItems", "oneOf", "allOf", "prefixItems"},
            "the format is not supported": node.get("format") == "uri",
        }
        if found := [objection for objection, holds in objections.items() if holds]:
            return found[0]
    return None


class Provider:
    """`script(number, request)` may return a `refusal`, text to answer with, or None for a sound answer.

    With `tpm` it meters tokens in a bucket that starts with `level` of them.
    """

    def __init__(self, script=None, latency=0.0, tpm=None, level=None):
        self.script = script
        self.latency = latency
        self.tpm = tpm
        self.output_tokens = 100
        self.requests = []
        self.statuses = []
        self.spent = 0
        self._level = tpm if level is None else level
        self._filled_at = time.monotonic()
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *raised):
        self._server.shutdown()
        self._server.server_close()

    @property
    def environment(self):
        return {"GROQ_API_BASE": self.url, "GROQ_BASE_URL": self.url, "GROQ_API_KEY": "test"}

    @property
    def sent(self):
        return "\n".join(
            message["content"] or "" for request in self.requests for message in request["messages"]
        )

    def serve(self, method, path, headers, body):
        """Returns the status, the body (JSON data, bytes, or an iterator of bytes) and the headers."""
        return self.respond(json.loads(body))

    def respond(self, request):
        used = {"prompt_tokens": tokens_in(request), "completion_tokens": self.output_tokens}
        used["total_tokens"] = sum(used.values())
        with self._lock:
            number = len(self.requests)
            self.requests.append(request)
            scripted, headers = self._meter(request, used) if self.tpm else (None, {})
        scripted = scripted or (self.script and self.script(number, request)) or self.objection(request)
        if isinstance(scripted, tuple):
            self.statuses.append(scripted[0])
            return scripted[0], scripted[1], headers | scripted[2]
        time.sleep(self.latency)
        self.statuses.append(200)
        return 200, self.reply(request, scripted, used), headers

    def objection(self, request):
        """The refusal that the provider documents for such a request, if any."""
        if objection := strict_mode_objection(request):
            return refusal(400, message=f"invalid JSON schema for response_format: {objection}")
        if request.get("response_format") and request.get("tools"):
            return refusal(400, message="response_format cannot be combined with tools")
        if not request.get("tools") and re.search("provided tool|multi-tool", str(request["messages"])):
            return refusal(400, "tool_use_failed", "Tool choice is none, but model called a tool")
        return None

    def reply(self, request, text, used):
        message = {"role": "assistant", **({"content": text} if text else chat_message(request))}
        return {
            "id": "reply",
            "object": "chat.completion",
            "created": 1,
            "model": request["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": used,
        }

    def _meter(self, request, used):
        now = time.monotonic()
        needed = used["prompt_tokens"] + (request.get("max_tokens") or 0)
        refused = None
        self._level = min(self.tpm, self._level + (now - self._filled_at) * self.tpm / 60)
        self._filled_at = now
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
    def respond(self):
        length = int(self.headers.get("content-length", 0))
        if len(body := self.rfile.read(length)) < length:
            return
        status, reply, headers = self.server.provider.serve(self.command, self.path, self.headers, body)
        if isinstance(reply, dict):
            reply = json.dumps(reply).encode() + b"\n"
        if isinstance(reply, bytes):
            headers = {"content-length": len(reply), **headers}
            reply = [reply]
        try:
            self.send_response(status)
            for name, value in {"content-type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in reply:
                self.wfile.write(chunk)
        except ConnectionError:
            self.close_connection = True  # Some tests kill the client mid-call.

    do_GET = do_POST = do_DELETE = respond

    def log_message(self, *ignored):
        pass
