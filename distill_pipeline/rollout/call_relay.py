"""Send the model calls of one worker to the gateway, until the worker returns its result."""

import asyncio

from distill_pipeline.core.records import SMOLAGENTS_API
from distill_pipeline.models.budget import CostTotals
from distill_pipeline.models.errors import GatewayStoppedError, ProviderError
from distill_pipeline.models.gateway import Gateway
from distill_pipeline.models.limits import AttemptTimeout
from distill_pipeline.rollout.abandoned_calls import InFlightCounter
from distill_pipeline.rollout.workers.pool import WorkerHandle
from distill_pipeline.rollout.workers.protocol import ModelCallReply, ModelCallRequest, WorkerResponse

RECORDING_SECONDS = 0.5


class ModelCallRelay:
    """Serves one job. `teacher` is the index of its teacher, and `sample` numbers the attempt."""

    def __init__(self, gateway: Gateway, in_flight: InFlightCounter, teacher: int, sample: int) -> None:
        self.spend = CostTotals()
        self.is_priced = True
        self.refusal: GatewayStoppedError | ProviderError | None = None  # why the job gets no more calls
        self._gateway, self._in_flight = gateway, in_flight
        self._teacher, self._sample = teacher, sample
        self._is_overdue = False

    async def serve(self, worker: WorkerHandle, timeout: AttemptTimeout) -> WorkerResponse:
        """Raise TimeoutError when `timeout` expires, and one of WORKER_EXIT_ERRORS if the worker exits."""
        calls: set[asyncio.Task[None]] = set()
        receiving, self._is_overdue = asyncio.create_task(worker.receive()), False
        try:
            while True:
                if calls:  # each runs the timeout itself, except while it waits for its turn
                    await asyncio.wait([receiving, *calls], return_when=asyncio.FIRST_COMPLETED)
                else:
                    async with timeout.running():
                        await asyncio.wait([receiving])
                for call in [call for call in calls if call.done()]:
                    calls.remove(call)
                    call.result()
                if not receiving.done():
                    continue
                if isinstance(message := receiving.result(), WorkerResponse):
                    return message
                if not isinstance(message, ModelCallRequest):
                    raise ConnectionError  # something else terminated the worker
                if self._is_overdue:
                    raise TimeoutError
                calls.add(asyncio.create_task(self._answer(worker, message, timeout)))
                receiving = asyncio.create_task(worker.receive())
        finally:
            for task in (receiving, *calls):
                task.cancel()
            await asyncio.gather(receiving, *calls, return_exceptions=True)

    async def _answer(self, worker: WorkerHandle, message: ModelCallRequest, timeout: AttemptTimeout) -> None:
        request, reply = message.request, ModelCallReply(message.call_id)
        request.teacher = self._teacher
        try:
            if self.refusal is None:
                with self._in_flight.track_call():
                    response = reply.response = await self._gateway.call(request, timeout, self._sample)
                response.replace_body(response.body)  # the worker parses it, so its messages need not be sent
                self.spend += CostTotals.from_response(response)
                self.is_priced &= response.usd is not None
                # The call is billed, so the worker gets time to record it.
                self._is_overdue |= timeout.seconds_left < RECORDING_SECONDS
                timeout.seconds_left = max(timeout.seconds_left, RECORDING_SECONDS)
        except GatewayStoppedError as error:
            self.refusal = error
        except ProviderError as error:
            if error.is_rejection and request.api != SMOLAGENTS_API:  # the agent may recover, as by compacting
                reply.rejection = (error.status, self._gateway.remove_keys(error.body))
            else:
                self.refusal = error
        worker.send(reply)
