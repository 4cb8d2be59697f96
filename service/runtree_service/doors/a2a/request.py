"""A JSON-RPC request, read within the limits. The dispatcher itself would read any, on the event loop."""

import json
from typing import Any

from a2a.server.jsonrpc_models import JSONParseError
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils import errors as a2a
from google.protobuf.json_format import ParseDict
from starlette.requests import Request
from starlette.responses import Response

from runtree.errors import RuntreeError, storable
from runtree_service.doors.a2a import data
from runtree_service.doors.a2a.errors import RequestId, error_response
from runtree_service.doors.http.parsing import QUICK_BODY_BYTES, check_values, read_body
from runtree_service.lanes import Threads

MAX_BODY_BYTES = 32 * 2**20  # Files come inline.
CONTENT_TYPES = ("application/json", "application/a2a+json")


class RpcRequest(Request):
    id: RequestId = None
    # What makes each method's params, for the dispatcher to fill in.
    models: dict[str, Any] = JsonRpcDispatcher.METHOD_TO_MODEL

    async def read(self, thread: Threads) -> Response | None:
        """Gives the error, if there is one. Large bodies take turns on a thread."""
        if self.headers.get("content-type", "").partition(";")[0].strip().lower() not in CONTENT_TYPES:
            why = "the Content-Type must be application/json"
            return error_response(a2a.ContentTypeNotSupportedError(why), 415)
        try:
            body = await read_body(self, MAX_BODY_BYTES)
            if len(body) <= QUICK_BODY_BYTES:
                self._parse(body)
            else:
                await thread.run(self._parse, body)
        except RuntreeError as error:
            return error_response(a2a.InvalidRequestError(str(error), {"reason": error.reason}), 413)
        except a2a.JSONParseError as error:  # The library can write only its other class of this name.
            return error_response(JSONParseError(message=str(error)), 200)
        except a2a.A2AError as error:
            return error_response(error, 200, self.id)
        return None

    async def json(self) -> Any:
        return self._call

    def _parse(self, body: bytes) -> None:
        """Leaves the dispatcher the envelope to check, and params that are already filled in."""
        check_values(body)
        try:
            self._call = call = json.loads(body.decode())
            # Python reads NaN and lone surrogates, which no answer could hold.
            json.dumps(call, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError) as error:
            raise a2a.JSONParseError(f"the body is not JSON: {error}") from None
        if not isinstance(call, dict):
            raise a2a.InvalidRequestError("the body must be one JSON object")
        self.id = call["id"] if type(call.get("id")) in (str, int) else None
        method = call.get("method") if call.get("jsonrpc") == "2.0" else None
        if isinstance(method, str) and method in self.models and isinstance(call.get("params"), dict):
            try:
                data.pack(call["params"])
                params = ParseDict(call.pop("params"), self.models[method](), ignore_unknown_fields=True)
            except Exception as error:  # On odd shapes, json_format raises more than ParseError.
                raise a2a.InvalidParamsError(storable(str(error))) from None
            self.models = {method: lambda: params}
