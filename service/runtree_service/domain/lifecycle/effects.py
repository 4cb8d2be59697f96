"""A rehearsal has no effect: a run that would have one ends instead."""

from runtree.errors import refusal
from runtree.v1.action_pb2 import Reserve
from runtree.v1.cause_pb2 import Cause
from runtree.v1.run_pb2 import Error
from runtree.v1.store_pb2 import SecretNews
from runtree_service.domain.calls.calls import Calls, Key
from runtree_service.domain.lifecycle import lifecycle
from runtree_service.domain.questions import secrets
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.talk.transcript import Transcript
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree

DIVERGED = "DIVERGED"
LACKS_SECRET = "it would have asked for the secret "
SHOWN_CHARS = 1000
# The fields and tools of a request with which its provider calls other servers, or changes what it keeps.
AT_PROVIDER = ("mcp", "mcp_servers", "mcp_toolset", "conversation", "container", "thread")


def permit(tree: Tree, run: Run, key: Key, read_only: bool = False) -> bool:
    """Only a step's request can say that it is read-only. Of any other attempt, its runner says so."""
    if not run.terms.rehearsal:
        return True
    if isinstance(key, int):
        call = run[Calls].numbered.get(key)
        read_only = bool(call and call.request and (call.request.read_only or call.request.about.model_call))
    if not read_only:
        cause = Cause(call=key) if isinstance(key, int) else Cause(tool_call_id=key)
        diverge(tree, run, f"it would have run {_in_words(run, key)}, which is not read_only", cause)
    return read_only


def refuse_at_provider(run: Run, request: Reserve) -> None:
    for doubt in request.doubts if run.terms.rehearsal else ():
        if doubt.name in AT_PROVIDER:
            raise refusal(DIVERGED, f"it would have sent `{doubt.name}`, with which the provider has effects")


def diverge(tree: Tree, run: Run, why: str, cause: Cause | None = None) -> None:
    """Its code gets no clean-up, since nothing has been done."""
    lifecycle.fail(tree, run, Error(reason=DIVERGED, message=why), "diverged", cleans_up=False, cause=cause)
    lifecycle.cleaned_up(tree, run, skipped=True)


def heed(tree: Tree, run: Run, error: Error) -> bool:
    """Ends the run if this is the refusal of something that a rehearsal may not do."""
    if has_diverged := run.terms.rehearsal and error.reason == DIVERGED:
        diverge(tree, run, lifecycle.agent_error(error).message)
    return has_diverged


def need_secret(tree: Tree, run: Run, news: SecretNews, rules: Rules) -> bool:
    """As `secrets.need`, but a rehearsal ends where it would ask."""
    if run.terms.rehearsal and not news.is_there:
        diverge(tree, run, LACKS_SECRET + news.name)
    return secrets.need(tree, run, news, rules)


def _in_words(run: Run, key: Key) -> str:
    if isinstance(key, str):
        asked = (call for event in run[Transcript].events for call in event.model_responded.tool_calls)
        return next((_tool(call.name, call.arguments) for call in asked if call.id == key), "a tool")
    call = run[Calls].numbered.get(key)
    if call and call.request and (about := call.request.about).tool:
        return _tool(about.tool, about.tool_arguments or about.tool_arguments_blob.beginning)
    return call.label[:SHOWN_CHARS] if call else "a step"


def _tool(name: str, arguments: str) -> str:
    return f"the tool {name[:100]} with {arguments[:SHOWN_CHARS]}{'…' * (len(arguments) > SHOWN_CHARS)}"
