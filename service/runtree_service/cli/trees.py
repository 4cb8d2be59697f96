"""Reads a tree's log from a server."""

from contextlib import aclosing

from runtree import Client
from runtree.v1.event_pb2 import RunEvent
from runtree.values.structs import lift


async def events_so_far(client: Client, tree_id: str) -> list[RunEvent]:
    root, events = client.handle(tree_id), []
    last = (await root.get()).sequence
    async with aclosing(
        root.events(include_descendants=True, include_values=True, include_step_values=True)
    ) as stream:
        async for event in stream:
            events.append(lift(event))  # An earlier release's server sends only views.
            if event.sequence >= last:
                break
    return events
