"""A worker's end of the connection over which the supervisor makes its model calls."""

import itertools
import threading
from multiprocessing.connection import Connection

import msgspec

from distill_pipeline.core.text import to_json
from distill_pipeline.models.errors import ProviderError
from distill_pipeline.models.exchange import ModelRequest, ModelResponse
from distill_pipeline.rollout.workers.protocol import ModelCallReply, ModelCallRequest

_decode_reply = msgspec.json.Decoder(ModelCallReply).decode


class CallRefused(BaseException):
    """The supervisor makes no more calls. It is no Exception, whose text smolagents would send to the model."""


class SupervisorClient:
    """Several threads may call at once. One of them at a time receives the replies for all."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._call_ids = itertools.count()
        self._replies: dict[int, ModelCallReply] = {}
        self._is_receiving = False
        self._changed = threading.Condition()
        self._send_lock = threading.Lock()

    def call_model(self, request: ModelRequest) -> ModelResponse:
        with self._send_lock:
            call_id = next(self._call_ids)
            self._connection.send_bytes(to_json(ModelCallRequest(call_id, request)))
        reply = self._wait_for_reply(call_id)
        if reply.rejection:
            raise ProviderError(reply.rejection[1], reply.rejection[0])
        if reply.response is None:
            raise CallRefused("The gateway makes no more calls for it.")
        return reply.response

    def _wait_for_reply(self, call_id: int) -> ModelCallReply:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: call_id in self._replies or not self._is_receiving)
                if call_id in self._replies:
                    return self._replies.pop(call_id)
                self._is_receiving = True
            try:
                reply = _decode_reply(self._connection.recv_bytes())
                self._replies[reply.call_id] = reply
            finally:
                with self._changed:
                    self._is_receiving = False
                    self._changed.notify_all()
