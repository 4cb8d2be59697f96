"""A2A's methods. The library's dispatcher parses their requests and writes their answers."""

import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers.request_handler import RequestHandler
from a2a.types import a2a_pb2 as a2a
from a2a.utils.errors import A2AError, PushNotificationNotSupportedError, UnsupportedOperationError
from a2a.utils.task import apply_history_length, validate_history_length

from runtree.errors import RuntreeError
from runtree_service.doors.a2a.errors import to_a2a
from runtree_service.doors.a2a.files import Files
from runtree_service.doors.a2a.listing import list_tasks
from runtree_service.doors.a2a.tasks import Changes, Tasks
from runtree_service.doors.a2a.view import INTERRUPTED, View
from runtree_service.errors import internal

log = logging.getLogger("runtree.http")


class Handler(RequestHandler):
    """For one request."""

    def __init__(self, tasks: Tasks, root: str) -> None:
        self._tasks, self._files = tasks, Files(root, tasks.read_file)
        self.refusal: RuntreeError | None = None  # The dispatcher cannot give it an HTTP status.

    async def on_message_send(self, params: a2a.SendMessageRequest, context: ServerCallContext) -> a2a.Task:
        with self._translating():
            view, changes = await self._send(params)
            while not (
                params.configuration.return_immediately or view.end or view.status.state in INTERRUPTED
            ):
                await anext(changes)
            return await self._files.sent(apply_history_length(view.task(), params.configuration))

    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        """It ends when it is the caller's turn. An approval comes from elsewhere, so it waits for that."""
        with self._translating():
            view, changes = await self._send(params)
            yield await self._files.sent(apply_history_length(view.task(), params.configuration))
            while not (view.end or view.ask):
                for update in await anext(changes):
                    yield await self._files.sent(update)

    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with self._translating():
            view, changes = await self._tasks.subscribe(params.id)
            yield await self._files.sent(view.task())
            async for updates in changes:
                for update in updates:
                    yield await self._files.sent(update)

    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        with self._translating():
            validate_history_length(params)
            view = await self._tasks.get(params.id)
            return await self._files.sent(apply_history_length(view.task(), params))

    async def on_list_tasks(
        self, params: a2a.ListTasksRequest, context: ServerCallContext
    ) -> a2a.ListTasksResponse:
        with self._translating():
            page = await list_tasks(self._tasks, params)
            for task in page.tasks:
                self._files.link(task)
            return page

    async def on_cancel_task(self, params: a2a.CancelTaskRequest, context: ServerCallContext) -> a2a.Task:
        with self._translating():
            task = (await self._tasks.cancel(params.id)).task()
            task.ClearField("history")  # The scope to cancel is not the scope to read.
            self._files.link(task)
            return task

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise UnsupportedOperationError("there is no extended card")

    async def _no_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    async def _send(self, params: a2a.SendMessageRequest) -> tuple[View, Changes]:
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise PushNotificationNotSupportedError
        return await self._tasks.send(params.message)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except A2AError:
            raise
        except RuntreeError as error:
            self.refusal = error
            raise to_a2a(error) from None
        except Exception:  # The dispatcher would show the caller its text.
            log.exception("an A2A call failed")
            raise to_a2a(internal()) from None
