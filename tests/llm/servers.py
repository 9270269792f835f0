"""Loopback servers for the clients of providers other than Groq. Each refuses what its provider does."""

import json
import os

from tests.provider import Provider, answer, refusal, strict_mode_objection, text_answer, tokens_in
from tests.samples import written


class OpenAI(Provider):
    """Serves both the chat API and the Responses API."""

    @property
    def environment(self):
        url = f"{self.url}/v1"
        return {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "OPENAI_API_KEY": "test"}

    def serve(self, method, path, headers, body):
        request = json.loads(body)
        if not path.endswith("/responses"):
            return self.respond(request)
        status, reply, headers = self.respond(_as_chat(request))
        return status, _as_response(reply) if status == 200 else reply, headers

    def objection(self, request):
        reasons = not request["model"].startswith("gpt-4")
        if reasons and "temperature" in request:
            message = "Unsupported value: 'temperature' does not support 0 with this model."
            return refusal(400, "unsupported_value", message, param="temperature")
        if reasons and "max_tokens" in request:
            return refusal(400, "unsupported_parameter", "Use 'max_completion_tokens'.", param="max_tokens")
        if (
            request["model"].startswith(("gpt-5.6", "gpt-6"))
            and request.get("tools")
            and "input" not in request
        ):
            return refusal(400, None, "Function tools with reasoning are not supported. Use /v1/responses.")
        if objection := strict_mode_objection(request):
            return refusal(400, None, f"The schema is not valid: {objection}.", param="response_format")
        return None


def _as_chat(request):
    """A request to the Responses API, with the fields of the chat API added."""
    form = request.get("text", {}).get("format")
    return request | {
        "messages": request["input"],
        "tools": [{"function": tool} for tool in request.get("tools", ())],
        "response_format": form and {"json_schema": form},
        "max_completion_tokens": request.get("max_output_tokens"),
    }


def _as_response(completion):
    message = completion["choices"][0]["message"]
    if calls := message.get("tool_calls"):
        item = {"type": "function_call", "call_id": "call", **calls[0]["function"]}
    else:
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        item = {"type": "message", "role": "assistant", "status": "completed", "content": [text]}
    used = completion["usage"]
    return {
        "id": "reply",
        "object": "response",
        "created_at": 1,
        "model": completion["model"],
        "status": "completed",
        "output": [{"id": "item", **item}],
        "usage": {"input_tokens": used["prompt_tokens"], "output_tokens": used["completion_tokens"]},
    }


class Anthropic(Provider):
    """Serves the Messages API. Every reply begins with a thinking block."""

    @property
    def environment(self):
        return {"ANTHROPIC_BASE_URL": self.url, "ANTHROPIC_API_URL": self.url, "ANTHROPIC_API_KEY": "test"}

    def objection(self, request):
        model = request["model"]
        is_forced = request.get("tool_choice", {}).get("type") in ("any", "tool")
        if "max_tokens" not in request:
            return refusal(400, message="max_tokens: Field required")
        if "temperature" in request and "-4-5" not in model:
            return refusal(400, message="`temperature` is deprecated for this model.")
        if is_forced and model in ("claude-sonnet-5-6", "claude-fable-5-1"):
            return refusal(
                400, message='tool_choice: type "tool" and "any" are not supported for this model.'
            )
        if "format" in request.get("output_config", {}) and model == "claude-haiku-5-5":
            return refusal(400, message="output_config.format is not supported for this model.")
        return None

    def reply(self, request, text, used):
        if tools := request.get("tools"):
            given = json.loads(answer(tools[0]["input_schema"], request))
            block = {"type": "tool_use", "id": "call", "name": tools[0]["name"], "input": given}
        else:
            form = request.get("output_config", {}).get("format")
            block = {
                "type": "text",
                "text": answer(form["schema"], request) if form else text_answer(request),
            }
        return {
            "id": "reply",
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": [{"type": "thinking", "thinking": "One case.", "signature": "s"}, block],
            "stop_reason": "tool_use" if tools else "end_turn",
            "usage": {"input_tokens": used["prompt_tokens"], "output_tokens": used["completion_tokens"]},
        }


class Ollama(Provider):
    """`cut` counts the requests that the real server would have shortened without saying so."""

    cut = 0

    @property
    def environment(self):
        return {"OLLAMA_HOST": self.url}

    def objection(self, request):
        if request["model"] == "absent":
            return 404, {"error": "model 'absent' not found"}, {}
        if request["model"] == "gemma3" and request.get("tools"):
            return 400, {"error": "gemma3 does not support tools"}, {}
        options = request["options"]
        self.cut += tokens_in(request) + options.get("num_predict", 0) > options.get("num_ctx", 4096)
        return None

    def reply(self, request, text, used):
        if tools := request.get("tools"):
            tool = tools[0]["function"]
            arguments = json.loads(answer(tool["parameters"], request))
            message = {
                "content": "",
                "tool_calls": [{"function": {"name": tool["name"], "arguments": arguments}}],
            }
        else:
            message = {"content": f"<think>One {{case}}.</think>\n{text_answer(request)}"}
        return {
            "model": request["model"],
            "message": {"role": "assistant", **message},
            "done": True,
            "done_reason": "stop",
            "prompt_eval_count": used["prompt_tokens"],
            "eval_count": used["completion_tokens"],
        }


class Azure(OpenAI):
    """A request names its deployment in the path."""

    @property
    def environment(self):
        return {"AZURE_OPENAI_ENDPOINT": self.url, "AZURE_OPENAI_API_KEY": "test", "OPENAI_API_VERSION": "1"}


class Bedrock(Provider):
    """Serves the Converse API. The SDK is given no reason to look anywhere else for credentials."""

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_DEFAULT_REGION": "eu-west-1",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
        }

    def __exit__(self, *raised):
        import boto3

        boto3.DEFAULT_SESSION = None  # It would keep this server's address and credentials.
        super().__exit__(*raised)

    @staticmethod
    def refusal(status, kind, message):
        return status, {"message": message}, {"x-amzn-errortype": kind}

    def serve(self, method, path, headers, body):
        request = json.loads(body)
        texts = [{"content": message["content"][0]["text"]} for message in request["messages"]]
        return self.respond(request | {"model": path.split("/")[2], "messages": texts})

    def objection(self, request):
        if "anthropic" not in request["model"] and "any" in request["toolConfig"].get("toolChoice", ()):
            return self.refusal(400, "ValidationException", "This model has no toolConfig.toolChoice.any.")
        return None

    def reply(self, request, text, used):
        tool = request["toolConfig"]["tools"][0]["toolSpec"]
        given = json.loads(answer(tool["inputSchema"]["json"], request))
        call = {"toolUseId": "call", "name": tool["name"], "input": given}
        counts = (used["prompt_tokens"], used["completion_tokens"], used["total_tokens"])
        return {
            "output": {"message": {"role": "assistant", "content": [{"toolUse": call}]}},
            "stopReason": "tool_use",
            "usage": dict(zip(("inputTokens", "outputTokens", "totalTokens"), counts, strict=True)),
            "metrics": {"latencyMs": 1},
        }


class Gemini(Provider):
    """Serves `generateContent`, with an episode of its own."""

    @property
    def environment(self):
        return {"GOOGLE_GEMINI_BASE_URL": self.url, "GOOGLE_API_KEY": "test"}

    @staticmethod
    def refusal(status, kind, message, **detail):
        return (
            status,
            {"error": {"code": status, "status": kind, "message": message, "details": [detail]}},
            {},
        )

    def serve(self, method, path, headers, body):
        request = json.loads(body)
        return self.respond(request | {"messages": request["contents"]})

    def objection(self, request):
        return None

    def reply(self, request, text, used):
        call = {"name": "Episodes", "args": {"episodes": [written(outcome="success")]}}
        counts = (used["prompt_tokens"], used["completion_tokens"], used["total_tokens"])
        names = ("promptTokenCount", "candidatesTokenCount", "totalTokenCount")
        return {
            "candidates": [
                {"content": {"role": "model", "parts": [{"functionCall": call}]}, "finishReason": "STOP"}
            ],
            "usageMetadata": dict(zip(names, counts, strict=True)),
        }


SERVERS = {
    "groq": Provider,
    "openai": OpenAI,
    "azure_openai": Azure,
    "anthropic": Anthropic,
    "ollama": Ollama,
    "bedrock": Bedrock,
    "bedrock_converse": Bedrock,
    "google_genai": Gemini,
}
