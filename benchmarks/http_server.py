"""An HTTP server that simulates a sink with 20 ms latency, and Lambda and DynamoDB with none."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator

from aiohttp import web

from local.install import PROJECT_ROOT

SINK_LATENCY_SECONDS = 0.02

_EMPTY_BLOCKED_KEY_INDEX = {
    "pk": {"S": "holds"},
    "sk": {"S": "marks#merged"},
    "format": {"N": "1"},
    "data": {"S": json.dumps({"relay": "Relay", "complete": True})},
    "body": {"B": base64.b64encode(b"").decode()},
}


@contextlib.contextmanager
def start_http_server() -> Iterator[str]:
    """Start the server process and yield its URL. It exits on stdin EOF, so it terminates with this process."""
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=PROJECT_ROOT
    ) as server:
        assert server.stdout
        yield server.stdout.readline().strip()


async def serve_requests() -> None:
    writes: list[tuple[str, int]] = []

    async def handle_write(request: web.Request) -> web.Response:
        await asyncio.sleep(SINK_LATENCY_SECONDS)
        writes.append((request.match_info["id"], int(await request.read())))
        return web.Response()

    async def pop_writes(_request: web.Request) -> web.Response:
        popped_writes, writes[:] = list(writes), []
        return web.json_response(popped_writes)

    async def handle_invoke(request: web.Request) -> web.Response:
        await request.read()
        return web.json_response({"batchItemFailures": []})

    async def get_configuration(_request: web.Request) -> web.Response:
        return web.json_response({"Timeout": 60})

    async def handle_dynamodb_request(request: web.Request) -> web.Response:
        await request.read()
        return web.json_response({"Items": [_EMPTY_BLOCKED_KEY_INDEX], "Responses": {}})

    app = web.Application(client_max_size=10**7)
    app.add_routes([web.put("/items/{id}", handle_write), web.delete("/items", pop_writes)])
    app.add_routes(
        [web.post("/{version}/functions/{name}/invocations", handle_invoke), web.post("/", handle_dynamodb_request)]
    )
    app.add_routes([web.get("/{version}/functions/{name}/configuration", get_configuration)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve_requests())
