"""A loopback server for Groq's Files and Batch API, as its documentation describes them."""

import email
import itertools
import json
import threading
from urllib.parse import parse_qs, urlsplit

from tests.provider import Provider, refusal, tokens_in

EXPIRED = object()
PAGE = 2


class BatchProvider(Provider):
    """A batch ends when it is looked at while `is_open`. Direct calls are answered as by `Provider`.

    `line_script(number, request)` may return a `refusal`, `EXPIRED`, text, or None for a sound answer.
    `before(method, path)` may return a `refusal`, and `after(method, path)` one that hides what was done.
    """

    def __init__(self):
        super().__init__()
        self.is_open = True
        self.line_script = lambda number, request: None
        self.before = lambda method, path: None
        self.after = lambda method, path: None
        self.files = {}
        self.batches = {}
        self.lines = []
        """The body of every request that came in a batch."""
        self.billed = 0
        self._file_numbers = itertools.count()
        self._line_numbers = itertools.count()
        self._routing = threading.Lock()

    def serve(self, method, path, headers, body):
        url = urlsplit(path)
        steps = url.path.split("/")[3:]
        if steps == ["chat", "completions"]:
            return super().serve(method, path, headers, body)
        if refused := self.before(method, steps):
            return refused
        with self._routing:
            reply = self._route(method, steps, parse_qs(url.query), headers, body)
        return self.after(method, steps) or (reply if isinstance(reply, tuple) else (200, reply, {}))

    def _route(self, method, steps, query, headers, body):
        match method, steps:
            case "POST", ["files"]:
                form = email.message_from_bytes(
                    f"Content-Type: {headers['Content-Type']}\n\n".encode() + body
                )
                part = next(part for part in form.get_payload() if part.get_filename())
                return {"id": self._keep(part.get_filename(), part.get_payload(decode=True))}
            case "GET", ["files"]:
                return {"data": [{"id": id, "filename": name} for id, (name, _) in self.files.items()]}
            case "GET", ["files", id, "content"] if id in self.files:
                return self.files[id][1]
            case "DELETE", ["files", id] if id in self.files:
                del self.files[id]
                return {"id": id, "deleted": True}
            case "POST", ["batches"]:
                batch = json.loads(body) | {"id": f"batch_{len(self.batches)}", "status": "in_progress"}
                self.batches[batch["id"]] = batch
                self.lines += [line["body"] for line in self._input(batch)]
                return batch
            case "GET", ["batches"]:
                start = int(query.get("cursor", ["0"])[0])
                paging = {"next_cursor": str(start + PAGE)} if start + PAGE < len(self.batches) else {}
                return {"data": list(self.batches.values())[start : start + PAGE], "paging": paging}
            case "GET", ["batches", id] if id in self.batches:
                if self.is_open and self.batches[id]["status"] == "in_progress":
                    self._finish(self.batches[id])
                return self.batches[id]
            case "POST", ["batches", id, "cancel"] if id in self.batches:
                self.batches[id]["status"] = "cancelled"
                return self.batches[id]
        return refusal(404, "not_found")

    def _keep(self, name, content):
        id = f"file_{next(self._file_numbers)}"
        self.files[id] = name, content
        return id

    def _input(self, batch):
        return [json.loads(line) for line in self.files[batch["input_file_id"]][1].splitlines()]

    def _finish(self, batch):
        results = [self._result(line) for line in self._input(batch)]
        done = [result for result in results if (result["response"] or {}).get("status_code") == 200]
        failed = [result for result in results if result not in done]
        for field, rows in (("output_file_id", done), ("error_file_id", failed)):
            content = "".join(json.dumps(row) + "\n" for row in reversed(rows)).encode()
            batch[field] = self._keep("results.jsonl", content) if rows else None
        batch["status"] = "expired" if any(result["error"] for result in results) else "completed"
        batch["request_counts"] = {"total": len(results), "completed": len(done), "failed": len(failed)}

    def _result(self, line):
        request = line["body"]
        result = {"custom_id": line["custom_id"], "response": None, "error": None}
        scripted = self.line_script(next(self._line_numbers), request) or self.objection(request)
        if scripted is EXPIRED:
            return result | {"error": {"code": "batch_expired", "message": "The window closed."}}
        if isinstance(scripted, tuple):
            return result | {"response": {"status_code": scripted[0], "body": scripted[1]}}
        self.billed += 1
        used = {"prompt_tokens": tokens_in(request), "completion_tokens": self.output_tokens}
        return result | {"response": {"status_code": 200, "body": self.reply(request, scripted, used)}}
