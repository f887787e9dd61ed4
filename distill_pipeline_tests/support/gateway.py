"""Calls through the real gateway, without agents and their worker processes."""

import asyncio

from distill_pipeline.core.settings import load_settings
from distill_pipeline.models.errors import ProviderError
from distill_pipeline.models.exchange import ModelRequest
from distill_pipeline.models.gateway import Gateway
from distill_pipeline.models.limits import AttemptTimeout


def build_request(prompt="Hello", purpose="agent", teacher=0, **body):
    return ModelRequest(purpose, {"messages": [{"role": "user", "content": prompt}]} | body, teacher)


def call_gateway(provider, *requests, **settings):
    """Send `requests` in sequence, and return the response or the error of each."""

    async def call_in_sequence():
        gateway, results = Gateway(load_settings(provider.settings | settings), 4), []
        for request in requests:
            try:
                results.append(await gateway.call(request, AttemptTimeout(60), 0))
            except ProviderError as error:
                results.append(error)
        await gateway.close()
        return results

    return asyncio.run(call_in_sequence())
