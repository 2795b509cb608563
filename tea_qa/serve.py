"""Serve a model: a page at /, POST /answer with {"question", "contexts"}, and GET /health.

tea-qa serve --model runs/tea-seed42 --precision int8
"""

import argparse
import asyncio
import json
import socket
from importlib.resources import files
from typing import Any

from tea_qa.corpus.example import validate_field
from tea_qa.corpus.passages import MultiContextRow, Passage
from tea_qa.errors import UserError, require_extra
from tea_qa.predict import format_answers
from tea_qa.reader import Reader, add_reader_arguments, load_reader

with require_extra("serve"):
    import uvicorn
    from starlette.applications import Starlette
    from starlette.concurrency import run_in_threadpool
    from starlette.exceptions import HTTPException
    from starlette.middleware.trustedhost import TrustedHostMiddleware
    from starlette.requests import Request
    from starlette.responses import HTMLResponse, JSONResponse, Response
    from starlette.routing import Route

LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
LIMITS = {
    "body_bytes": 2_000_000,
    "question_characters": 2_000,
    "contexts": 100,
    "total_context_characters": 100_000,
    "top_k": 20,
    "pending_requests": 128,
}
# The browser lets the page load nothing, and contact only this server.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; "
    "frame-ancestors 'none'"
)


def main(argv: list[str]) -> None:
    args = _create_parser().parse_args(argv)
    # Bound first, so that a port in use is reported before the model loads.
    with _open_socket(args.host or LOOPBACK_HOSTS[0], args.port) as listener:
        app = create_app(load_reader(args))
        if not args.host:
            # A web site could otherwise reach this server, by resolving its own name to the loopback address.
            app.add_middleware(TrustedHostMiddleware, allowed_hosts=LOOPBACK_HOSTS)
        host, port, *_ = listener.getsockname()
        print(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tea-qa serve", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", required=True, metavar="DIR", help="a trained model's directory, or its name on the Hub")
    add("--host", metavar="ADDRESS", help="0.0.0.0 lets any machine connect (default: only this one)")
    add("--port", type=int, default=7860, help="0 selects a free one (default: 7860)")
    add_reader_arguments(parser)
    return parser


def _open_socket(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on --host {host} --port {port}: {error}") from None
    # Connections inherit it. Without it, each response on a reused connection is delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_app(reader: Reader) -> Starlette:
    page = (files("tea_qa") / "serve.html").read_bytes()
    is_calibrated = bool(getattr(reader.model.config, "calibration", None))
    # One request uses all the cores, so requests take turns.
    model_lock, request_slots = asyncio.Lock(), asyncio.Semaphore(LIMITS["pending_requests"])

    async def get_page(request: Request) -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY})

    async def get_health(request: Request) -> Response:
        return JSONResponse({"status": "ok", "calibrated": is_calibrated, "limits": LIMITS})

    async def post_answer(request: Request) -> Response:
        if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
            raise HTTPException(403, "requests from the pages of other sites are refused")
        question, contexts, top_k = _parse_request(await request.body())
        if request_slots.locked():
            raise HTTPException(503, f"{LIMITS['pending_requests']} requests are pending. Try again later.")
        async with request_slots, model_lock:
            if await request.is_disconnected():
                raise HTTPException(408, "the client closed the connection")
            answers = await run_in_threadpool(reader.answer_from_contexts, question, contexts, top_k)
        row = MultiContextRow("", question, tuple(map(Passage, contexts)), has_context_list=True)
        return JSONResponse(format_answers(row, answers, top_k))

    async def report_error(request: Request, error: Any) -> Response:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    return Starlette(
        routes=[
            Route("/", get_page),
            Route("/health", get_health),
            Route("/answer", post_answer, methods=["POST"]),
        ],
        exception_handlers={HTTPException: report_error},
        max_body_size=LIMITS["body_bytes"],
    )


def _parse_request(body: bytes) -> tuple[str, list[str], int]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict) or fields.keys() - {"top_k"} != {"question", "contexts"}:
        raise HTTPException(400, "the body must be an object with question, contexts and optionally top_k")
    question, contexts, top_k = fields["question"], fields["contexts"], fields.get("top_k", 1)
    if not isinstance(question, str) or not question.strip():
        raise HTTPException(400, "question must be a string that is not blank")
    if not isinstance(contexts, list) or not contexts or not all(isinstance(text, str) for text in contexts):
        raise HTTPException(400, "contexts must be a list of one or more strings")
    if type(top_k) is not int or top_k < 1:
        raise HTTPException(400, "top_k must be an integer >= 1")
    sizes = {
        "question_characters": len(question),
        "contexts": len(contexts),
        "total_context_characters": sum(map(len, contexts)),
        "top_k": top_k,
    }
    for name, size in sizes.items():
        if size > LIMITS[name]:
            raise HTTPException(413, f"the limit on {name} is {LIMITS[name]:,}, got {size:,}")
    try:
        validate_field(question, "question")
        for index, context in enumerate(contexts):
            validate_field(context, f"contexts[{index}]")
    except UserError as error:
        raise HTTPException(400, str(error)) from None
    return question, contexts, top_k
