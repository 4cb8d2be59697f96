"""A job is a run that the server itself carries out. It is no agent, so nothing starts one by name."""

from runtree.v1.event_pb2 import RUNNER_JOB, RunEvent, Spawned
from runtree.v1.payload_pb2 import Payload
from runtree.v1.run_pb2 import RunSpec
from runtree.values import to_payload
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree

JOBS = DELETE_RUNS, DELETE_USER, RETRY_RUNS, CANCEL_RUNS = (
    *("runtree/delete-runs", "runtree/delete-user"),
    *("runtree/retry-runs", "runtree/cancel-runs"),
)
WALL_SECONDS = 90 * 86_400
ORDERS = "job/"


def order_stream(job_id: str) -> str:
    """An order may name a user or quote a label, and the job's own events outlast what it deletes."""
    return ORDERS + job_id


def root_terms(kind: str, tenant: str, user: str, dry_run: bool) -> Spawned:
    params = to_payload({"dry_run": dry_run}, "params")
    spec = RunSpec(agent=kind, params_payload=params, max_wall_seconds=WALL_SECONDS)
    return Spawned(spec=spec, runner=RUNNER_JOB, tenant=tenant, user=user)


def is_nobodys(root: Spawned) -> bool:
    """The deletion of a user is. It shows only counts, so anyone in the tenant who has its id may watch."""
    return root.runner == RUNNER_JOB and not root.user


def report(tree: Tree, run: Run, progress: Payload) -> None:
    """No limit on a tree's size ends a job."""
    run.require_live()
    tree.record(run, state_changed={}, state_changed_payload=progress)


def _progressed(tree: Tree, run: Run, event: RunEvent) -> None:
    if run.terms.runner == RUNNER_JOB:
        run.stalls = 0


APPLY: dict[str, Apply] = {"state_changed": _progressed}
