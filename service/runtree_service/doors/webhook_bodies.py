"""What the webhook says of an event."""

import json
from typing import Any

from runtree.runs import tree_of
from runtree.v1.event_pb2 import RunEnd
from runtree.v1.run_pb2 import RunStatus
from runtree_service.doors.protojson import to_dict
from runtree_service.store.deliveries import ASKED, Delivery

TEXT_CHARS = 4000


def message_id_of(delivery: Delivery) -> str:
    name = delivery.event.question_asked.question_id or f"{delivery.event.run_id}-ended"
    return "msg_" + name.replace(".", "_")  # The scheme allows no dot in an id.


def body_of(delivery: Delivery) -> bytes:
    event, root = delivery.event, delivery.root
    data: dict[str, Any] = {"tenant": root.tenant, "user": root.user, "rootRunId": tree_of(event.run_id)}
    if delivery.kind is ASKED:
        data["question"] = to_dict(event.question_asked)
    else:
        data["run"] = _ended_run(delivery)
    body = {"type": delivery.kind.name, "timestamp": event.time.ToJsonString(), "data": data}
    return json.dumps(body).encode()


def _ended_run(delivery: Delivery) -> dict[str, Any]:
    """Small whatever the run gave. GetRun has the rest."""
    event, spec = delivery.event, delivery.root.spec
    end: RunEnd = getattr(event, str(event.WhichOneof("kind")))
    text, is_large = end.final_text or end.final_text_blob.beginning, end.HasField("final_text_blob")
    run = {
        "runId": event.run_id,
        "agent": spec.agent,
        "labels": dict(spec.labels),
        "status": RunStatus.Name(event.status),
        "stopReason": end.stop_reason,
        "finalText": text[:TEXT_CHARS],
        "truncated": is_large or end.truncated or len(text) > TEXT_CHARS,
    }
    if end.HasField("error"):
        run["error"] = {"reason": end.error.reason, "message": end.error.message[:TEXT_CHARS]}
    return run
