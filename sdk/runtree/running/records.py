"""What is recorded of an attempt at a step."""

from runtree.errors.secrets import known_secrets
from runtree.replay import exceptions
from runtree.v1.event_pb2 import StepFinished
from runtree.values import to_json
from runtree.values.secrets import refuse_secrets
from runtree.values.shapes import Shape


def record_of(name: str, value: object, raised: BaseException | None, shape: Shape | None) -> StepFinished:
    record = StepFinished(name=name)
    if raised is None:
        try:
            data = to_json(shape.dump(value, "value") if shape else value, "value").encode()
            if secrets := known_secrets.get(None):
                refuse_secrets(secrets, data, f"the value of the step {name!r}")
            record.value = data
        except BaseException as unstorable:  # A value's own methods run here.
            raised = unstorable
    if raised is not None:
        exceptions.record(raised, record)
    return record
