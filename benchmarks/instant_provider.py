"""A loopback Chat Completions provider that answers at once. A stream has one chunk for each of its 20 words."""

import sys

import msgspec
import uvloop
from aiohttp import web

WORDS = [f"word{index} " for index in range(20)]
HEAD = {"id": "chatcmpl-1", "created": 1, "model": "teacher"}
USAGE = {"prompt_tokens": 3000, "completion_tokens": 20, "total_tokens": 3020}
CHOICE = {"index": 0, "message": {"role": "assistant", "content": "".join(WORDS)}, "finish_reason": "stop"}
COMPLETION = msgspec.json.encode(HEAD | {"object": "chat.completion", "choices": [CHOICE], "usage": USAGE})
CHUNKS = [
    *({"choices": [{"index": 0, "delta": {"content": word}, "finish_reason": None}]} for word in WORDS),
    {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
    {"choices": [], "usage": USAGE},
]
EVENTS = [b"data: %b\n\n" % msgspec.json.encode(HEAD | {"object": "chat.completion.chunk"} | chunk) for chunk in CHUNKS]


class Options(msgspec.Struct):
    stream: bool = False


async def complete(request: web.Request) -> web.StreamResponse:
    if not msgspec.json.decode(await request.read(), type=Options).stream:
        return web.Response(body=COMPLETION, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for event in EVENTS:
        await response.write(event)
    await response.write_eof(b"data: [DONE]\n\n")
    return response


async def report_health(request: web.Request) -> web.Response:
    return web.json_response({})


if __name__ == "__main__":
    application = web.Application()
    application.add_routes([web.post("/v1/chat/completions", complete), web.get("/health", report_health)])
    options = {"backlog": 1024, "print": None, "access_log": None, "loop": uvloop.new_event_loop()}
    web.run_app(application, host="127.0.0.1", port=int(sys.argv[1]), **options)
