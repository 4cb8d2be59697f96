"""A watch's events as its messages."""

from collections.abc import Iterable, Iterator

from runtree.v1.event_pb2 import RunEvent
from runtree.v1.run_service_pb2 import WatchRunResponse
from runtree.values import file_ids

# Small enough that a page always has room for its views, which can be many times the size of their JSON.
PAGE_BYTES = 128 * 1024


def alone(event: RunEvent) -> WatchRunResponse:
    return WatchRunResponse(event=event)


def paged(events: Iterable[RunEvent]) -> Iterator[WatchRunResponse]:
    """An event that may have a large value put back goes alone, so that it has a whole message's room."""
    page: list[bytes] = []
    size = 0
    for event in events:
        data = event.SerializeToString()
        more = PAGE_BYTES if file_ids.PREFIX_BYTES in data else len(data)
        if page and size + more > PAGE_BYTES:
            yield _message(page)
            page, size = [], 0
        page.append(data)
        size += more
    if page:
        yield _message(page)


def _message(page: list[bytes]) -> WatchRunResponse:
    """Parsing an event in place is quicker than copying it."""
    if not page[1:]:
        return alone(RunEvent.FromString(page[0]))
    message = WatchRunResponse()
    add = message.page.events.add
    for data in page:
        add().MergeFromString(data)
    return message
