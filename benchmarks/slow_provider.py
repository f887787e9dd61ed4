"""A loopback provider that takes a fixed time per call and costs little CPU. Every task takes three calls."""

import asyncio
import sys
import time

import msgspec
from aiohttp import web

port, delay = int(sys.argv[1]), float(sys.argv[2])
answered: list[float] = []


async def complete(request: web.Request) -> web.Response:
    step = (await request.read()).count(b'"assistant"')
    await asyncio.sleep(delay)
    action = "final_answer(42)" if step >= 2 else f"print({step} * 21)"
    message = {"role": "assistant", "content": f"Thought: Step {step}.\n<code>\n{action}\n"}
    usage = {"prompt_tokens": 2400, "completion_tokens": 20}
    answered.append(time.monotonic())
    body = {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": usage}
    return web.Response(body=msgspec.json.encode(body), content_type="application/json")


async def take_times(request: web.Request) -> web.Response:
    times, answered[:] = list(answered), []
    return web.json_response(times)


app = web.Application()
app.add_routes([web.post("/chat/completions", complete), web.get("/times", take_times)])
web.run_app(app, host="127.0.0.1", port=port, backlog=1024, print=None, access_log=None)
