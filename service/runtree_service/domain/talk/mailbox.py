"""A run's mailbox. Code receives one message at a time, by topic. A model reads all that there are."""

import bisect
import hashlib
import json
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from runtree.errors import refusal
from runtree.runs import ENDS
from runtree.v1 import event_pb2 as ev
from runtree.v1.action_pb2 import Receive
from runtree.v1.run_service_pb2 import SendMessageRequest, SendMessageResponse
from runtree.v1.store_pb2 import MessageKept
from runtree.v1.talk_pb2 import Message
from runtree.values import from_payload
from runtree_service.domain.calls import calls
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree import large
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree, micros


@dataclass(slots=True)
class Topic:
    """The part of a mailbox's unread messages and receivers that is on one topic."""

    unread: list[int] = field(default_factory=list)
    receivers: OrderedDict[int, ev.Receiving] = field(default_factory=OrderedDict)


@dataclass(slots=True)
class Mailbox:
    """A message is known by the sequence at which it arrived."""

    messages: dict[int, ev.MessageArrived] = field(default_factory=dict)
    unread: list[int] = field(default_factory=list)
    keys: dict[tuple[str, str], int] = field(default_factory=dict)  # By sender and key.
    receivers: dict[int, ev.Receiving] = field(default_factory=dict)  # By call.
    reused: list[int] = field(default_factory=list)  # Those that a fork has from its original.
    topics: defaultdict[str, Topic] = field(default_factory=lambda: defaultdict(Topic))
    fresh: dict[str, None] = field(default_factory=dict)  # Topics with news since receivers were last served.
    successor: "Mailbox | None" = None  # Once its run has continued as new.

    def kept(self, sender: str, key: str) -> MessageKept | None:
        sequence = self.keys.get((sender, key))
        return MessageKept(sequence=sequence, digest=_digest(self.messages[sequence])) if sequence else None


@dataclass(slots=True)
class Listening:
    """On a root: the runs that have begun to wait for a message with no time-out."""

    runs: dict[Run, None] = field(default_factory=dict)


def unread(run: Run) -> list[int]:
    return run[Mailbox].unread if Mailbox in run.slices else []


def has_unread(run: Run, topic: str) -> bool:
    return bool(run[Mailbox].topics[topic].unread)


def is_interrupted(run: Run) -> bool:
    return any(run[Mailbox].messages[sequence].interrupt for sequence in unread(run))


def waits_for_good(run: Run) -> bool:
    return any(not receiving.HasField("deadline") for receiving in run[Mailbox].receivers.values())


def take_listening(tree: Tree) -> list[Run]:
    """Each run that may wait for good, unless an earlier call gave it."""
    return list(tree.root.slices.pop(Listening, Listening()).runs)


def keys_prefix(tree_id: str) -> str:
    return f"message/{tree_id}/"


def key_prefix(tree_id: str, sender: str, key: str) -> str:
    """A kept key is a tiny stream. Its name ends with the sequence of the `continued` that kept it."""
    return f"{keys_prefix(tree_id)}{hashlib.sha256(json.dumps([sender, key]).encode()).hexdigest()[:32]}/"


def keys_to_keep(run: Run, sequence: int) -> dict[str, MessageKept | None]:
    """By their streams, those of the messages that a new segment would forget."""
    mailbox, stay = run[Mailbox], set(unread(run))
    read = (whose for whose, arrived_at in mailbox.keys.items() if arrived_at not in stay)
    return {f"{key_prefix(run.id, *whose)}{sequence:019}": mailbox.kept(*whose) for whose in read}


def send(
    tree: Tree,
    run: Run,
    request: SendMessageRequest,
    sender: str,
    rules: Rules,
    earlier: MessageKept | None = None,
) -> SendMessageResponse:
    """`earlier` is the message that had the key in an earlier segment."""
    mailbox, limits, key = run[Mailbox], rules.limits, request.idempotency_key
    checks.name(key, "idempotency_key")
    checks.name(request.topic, "topic")
    is_for_model = run.terms.runner == ev.RUNNER_MODEL  # Which is shown all of it.
    checks.size(
        len(request.text.encode()), limits.max_text_bytes if is_for_model else limits.max_prompt_bytes, "text"
    )
    message = Message(text=request.text, topic=request.topic, sender=sender)
    if request.HasField("data_payload"):
        checks.data(
            request.data_payload, limits.max_schema_bytes if is_for_model else limits.max_params_bytes, "data"
        )
        message.data_payload.CopyFrom(request.data_payload)
    arrived = ev.MessageArrived(message=message, interrupt=request.interrupt, idempotency_key=key)
    if first := earlier or mailbox.kept(sender, key):
        if first.digest != _digest(arrived):
            raise refusal("KEY_REUSED", "this key sent a different message", "idempotency_key")
        return SendMessageResponse(sequence=first.sequence, deduplicated=True)
    run.require_live()
    tree.require_room(limits)
    if len(mailbox.unread) - _copies_among(mailbox.unread, mailbox) >= limits.max_unread_messages:
        full = f"run {run.id} has {limits.max_unread_messages:,} unread messages (max_unread_messages)"
        raise refusal("MAILBOX_FULL", full)
    tree.record(run, message_arrived=arrived)
    response = SendMessageResponse(sequence=tree.version)
    serve_receivers(tree, run)
    return response


def receive(tree: Tree, run: Run, request: Receive, call: dict[str, Any], skips_reused: bool = False) -> None:
    checks.name(request.topic, "topic")
    timeout = checks.duration(request.timeout, "timeout") if request.HasField("timeout") else None
    receiving = ev.Receiving(topic=request.topic, skips_reused=skips_reused)
    if (sequence := _next(run, receiving)) or timeout == 0:
        tree.record(run, **call, received=ev.Received(message_sequence=sequence))
    else:
        if timeout:
            receiving.deadline.FromMicroseconds(tree.now + timeout)
        tree.record(run, **call, receiving=receiving)


def serve_receivers(tree: Tree, run: Run) -> None:
    if not unread(run) or run.done:
        return
    fresh, run[Mailbox].fresh = run[Mailbox].fresh, {}
    for topic in (run[Mailbox].topics[name] for name in fresh):
        while topic.unread:
            served = ((n, found) for n, each in topic.receivers.items() if (found := _next(run, each)))
            number, sequence = next(served, (0, 0))
            if not sequence:
                break
            tree.record(run, call=number, received=ev.Received(message_sequence=sequence))


def for_model(run: Run, max_bytes: int, whole: Callable[[Message], Message]) -> ev.Prompted:
    """The oldest unread messages, as many as fit and at least one. `whole` gives one its large values."""
    prompt, texts = ev.Prompted(), list[str]()
    for sequence in unread(run):
        text = _in_words(run, whole(run[Mailbox].messages[sequence].message))
        max_bytes -= len(text.encode())
        if texts and max_bytes < 0:
            break
        texts.append(text)
        prompt.message_sequences.append(sequence)
    prompt.text = "\n\n".join(texts)
    return prompt


def _digest(arrived: ev.MessageArrived) -> bytes:
    message = arrived.message
    gist = (
        large.identity(message, "text"),
        large.identity(message.data_payload),
        message.topic,
        arrived.interrupt,
    )
    return hashlib.sha256(json.dumps(gist).encode()).digest()[:16]


def _in_words(run: Run, message: Message) -> str:
    """The user's own words come as they are, like the prompt. Others' are marked as theirs."""
    about = [f"from run {message.sender}"] * (message.sender != run.terms.user)
    about += [f"on the topic {json.dumps(message.topic, ensure_ascii=False)}"] * bool(message.topic)
    data = message.data_payload.json and json.dumps(from_payload(message.data_payload), ensure_ascii=False)
    lines = [f"[Message {' '.join(about)}]" * bool(about), message.text, data and f"Data: {data}"]
    return "\n".join(filter(None, lines)) or "[An empty message]"


def _next(run: Run, receiving: ev.Receiving) -> int:
    mailbox = run[Mailbox]
    on_topic = mailbox.topics[receiving.topic].unread
    first = _copies_among(on_topic, mailbox) if receiving.skips_reused else 0
    return on_topic[first] if first < len(on_topic) else 0


def _copies_among(sequences: list[int], mailbox: Mailbox) -> int:
    """A fork's code starts with all the messages that its original got over time, so those come first."""
    return bisect.bisect_right(sequences, mailbox.reused[-1]) if mailbox.reused else 0


def _time_out(tree: Tree, run: Run, number: int) -> None:
    if number in run[Mailbox].receivers:
        tree.record(run, call=number, received=ev.Received())


def _stop_waiting(run: Run, number: int) -> None:
    if (receiving := run[Mailbox].receivers.pop(number, None)) is not None:
        del run[Mailbox].topics[receiving.topic].receivers[number]
        run.inputs_awaited -= 1


def _mark_unread(mailbox: Mailbox, sequence: int) -> None:
    topic = mailbox.messages[sequence].message.topic
    bisect.insort(mailbox.unread, sequence)
    bisect.insort(mailbox.topics[topic].unread, sequence)
    mailbox.fresh[topic] = None


def _mark_read(mailbox: Mailbox, sequence: int) -> None:
    for sequences in (mailbox.unread, mailbox.topics[mailbox.messages[sequence].message.topic].unread):
        del sequences[bisect.bisect_left(sequences, sequence)]


def _arrived(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    _put(run[Mailbox], event.sequence, event.message_arrived)
    if event.reused:
        run[Mailbox].reused.append(event.sequence)


def _put(mailbox: Mailbox, sequence: int, arrived: ev.MessageArrived) -> None:
    mailbox.messages[sequence] = arrived
    _mark_unread(mailbox, sequence)
    if arrived.idempotency_key:
        mailbox.keys[arrived.message.sender, arrived.idempotency_key] = sequence


def _continued(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    old = run[Mailbox]
    run.slices[Mailbox] = old.successor = Mailbox()
    for sequence in event.continued.unread_sequences:
        _put(old.successor, sequence, old.messages[sequence])


def _receiving(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    calls.waiting(tree, run, event)
    run[Mailbox].receivers[event.call] = event.receiving
    run[Mailbox].topics[event.receiving.topic].receivers[event.call] = event.receiving
    run.inputs_awaited += 1
    if event.receiving.HasField("deadline"):
        tree.set_deadline(micros(event.receiving.deadline), run, event.call, _time_out)
    else:
        tree.root[Listening].runs[run] = None


def _received(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    calls.answered(tree, run, event)
    _stop_waiting(run, event.call)
    if event.received.message_sequence:
        _mark_read(run[Mailbox], event.received.message_sequence)


def _cancelled(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    _stop_waiting(run, event.call)
    answer = run[calls.Calls].numbered[event.call].answer
    if answer is not None and answer.received.message_sequence:  # The code never saw it.
        _mark_unread(run[Mailbox], answer.received.message_sequence)


def _prompted(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    for sequence in event.prompted.message_sequences:
        _mark_read(run[Mailbox], sequence)


def _done(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    for number in list(run[Mailbox].receivers) if run.awaiting_input else ():
        _stop_waiting(run, number)


APPLY: dict[str, Apply] = {
    "message_arrived": _arrived,
    "message_sent": calls.answered,
    "receiving": _receiving,
    "received": _received,
    "call_cancelled": _cancelled,
    "prompted": _prompted,
    "continued": _continued,
    **dict.fromkeys(("returned", "continuing", "stopping", *ENDS), _done),
}
