"""Sends requests to a gateway."""

import asyncio
import json
import socket
import urllib.error
import urllib.request
from collections import Counter

import aiohttp
import openai


def client(gateway, key="none"):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0, timeout=300)


def talk(text, model="m", **fields):
    return {"model": model, "messages": [{"role": "user", "content": text}], **fields}


def http(gateway, path="/v1/chat/completions", body=None, key=None, timeout=120, **headers):
    """The response, whatever its status."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    try:
        return urllib.request.urlopen(urllib.request.Request(gateway.url + path, data, headers), timeout=timeout)
    except urllib.error.HTTPError as error:
        return error


def post(gateway, body, path="/v1/chat/completions", **options):
    with http(gateway, path, body, **options) as response:
        return response.status, json.load(response)


def outcome(gateway, key, text="hello", model="m"):
    """200, or the error's code."""
    status, answer = post(gateway, talk(text, model), key=key)
    return answer["error"]["code"] if status != 200 else status


def connect(gateway):
    return socket.create_connection(("127.0.0.1", int(gateway.url.rpartition(":")[2])), timeout=60)


def metric(gateway, name, **labels):
    lines = http(gateway, "/metrics").read().decode().splitlines()
    wanted = [f'{key}="{value}"' for key, value in labels.items()]
    own = (line for line in lines if line.startswith(f"llmgw_gateway_{name}{{") and all(w in line for w in wanted))
    return sum(float(line.split()[-1]) for line in own)


def streams(gateway, body, at_once, go_on):
    """Streams while `go_on(outcomes)` is true. Counts complete answers by engine, and other answers by their text."""
    outcomes = Counter()

    async def one_client(session):
        while go_on(outcomes):
            async with session.post(f"{gateway.url}/v1/chat/completions", json=body | {"stream": True}) as response:
                text = await response.text()
            whole = text.endswith("data: [DONE]\n\n")
            outcomes[int(json.loads(text[6 : text.index("\n")])["id"]) if whole else text] += 1

    async def run():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(one_client(session) for _ in range(at_once)))

    asyncio.run(run())
    return outcomes
