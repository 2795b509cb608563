"""A loopback stand-in for an OpenAI-compatible server."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple


class Response(NamedTuple):
    status: int
    body: str
    headers: dict[str, str] = {}


def create_completion(content: str | None, finish_reason: str = "stop") -> Response:
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": content},
        "finish_reason": finish_reason,
    }
    return Response(200, json.dumps({"object": "chat.completion", "choices": [choice]}))


def translate_lines(body: dict[str, Any], translate: Callable[[str], str]) -> str:
    """The reply of a model that follows the instructions."""
    lines = (line.partition(" ") for line in body["messages"][-1]["content"].splitlines())
    return "\n".join(f"{number} {translate(text)}" for number, _, text in lines)


@contextmanager
def serve_chat(respond: Callable[[dict[str, Any]], Response]) -> Iterator[str]:
    """Yield the base URL. `respond` gets each request's body, with its header under `authorization`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, text, headers = respond(body | {"authorization": self.headers["Authorization"]})
            with suppress(ConnectionError):  # After the client's timeout.
                self.send_response_only(status)
                defaults = {"Content-Type": "application/json", "Content-Length": str(len(text.encode()))}
                for name, value in (defaults | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
