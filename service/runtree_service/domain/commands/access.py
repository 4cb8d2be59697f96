"""Who is calling, and what they may touch."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from runtree.errors import refusal
from runtree.v1.event_pb2 import Spawned
from runtree.v1.talk_pb2 import QUESTION_KIND_MISMATCH, Question
from runtree_service.domain.jobs import is_nobodys
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import not_found

SCOPES = ("read", "write", "read-tenant", "approve", "work", "metrics", "admin")
READ, WRITE, READ_TENANT, APPROVE, WORK, METRICS, ADMIN = SCOPES
USUAL_SCOPES = (READ, WRITE)


@dataclass(frozen=True)
class Caller:
    """Whom a token stands for."""

    tenant: str
    user: str
    scopes: frozenset[str]
    traceparent: str = ""
    authenticated: bool = True
    max_message_bytes: int = 0  # If it takes larger responses than gRPC's clients do by default.

    @property
    def only_user(self) -> str | None:
        """The user whose runs it sees. None is all of the tenant's."""
        return None if READ_TENANT in self.scopes else self.user

    def require(self, *scopes: str) -> None:
        """Any one of them."""
        if self.scopes.isdisjoint(scopes) and not (READ in scopes and READ_TENANT in self.scopes):
            raise refusal("FORBIDDEN", f"this token lacks the scope {' or '.join(map(repr, scopes))}")

    def sees(self, tenant: str, user: str) -> bool:
        return tenant == self.tenant and self.only_user in (None, user)

    def require_may_read(self, root: Spawned, run_id: str) -> None:
        if not self.sees(root.tenant, self.user if is_nobodys(root) else root.user):
            raise not_found(run_id)

    def require_may_change(self, root: Spawned, run_id: str) -> None:
        self.require_may_read(root, run_id)
        if is_nobodys(root):
            self.require(ADMIN)
        elif root.user != self.user:
            raise refusal("FORBIDDEN", f"run {run_id} belongs to another user")

    def require_may_rehearse(self, root: Spawned, run_id: str) -> None:
        """Or cancel a rehearsal. It is the original's user's, so nobody else may steer it."""
        self.require_may_read(root, run_id)
        if root.user != self.user:
            self.require(ADMIN)

    @property
    def of_questions(self) -> "Caller":
        """Whoever may answer for the tenant sees its questions, though not its runs."""
        is_for_tenant = not self.scopes.isdisjoint({APPROVE, ADMIN})
        return replace(self, scopes=self.scopes | {READ_TENANT}) if is_for_tenant else self

    def sees_question(self, run: Run, question: Question) -> bool:
        """Of a tree of its tenant."""
        if question.kind == QUESTION_KIND_MISMATCH:
            return ADMIN in self.scopes
        is_own = READ in self.scopes and run.terms.user == self.user
        return is_own or not self.scopes.isdisjoint({APPROVE, READ_TENANT})

    def require_may_answer(self, run: Run, question: Question, approves: bool) -> None:
        if question.kind == QUESTION_KIND_MISMATCH:
            return self.require(ADMIN)
        self.require(WRITE, APPROVE)
        if run.terms.user != self.user:
            self.require(APPROVE)
        elif approves and question.needs_other_user and self.authenticated:
            raise refusal(
                "FORBIDDEN", f"{question.tool} needs the approval of someone other than the run's user"
            )
        return None


def is_name(name: object) -> bool:
    """Of a tenant or a user."""
    return isinstance(name, str) and name.isprintable() and 0 < len(name) <= 128


def named(tenant: str, user: str, scopes: Iterable[str] = USUAL_SCOPES) -> Caller:
    """Somebody whom an app vouches for."""
    for field, name in (("tenant", tenant), ("user", user)):
        if not is_name(name):
            raise refusal(
                "INVALID_FIELD", f"must be text of 1 to 128 printable characters, not {name!r:.140}", field
            )
    given = frozenset([scopes] if isinstance(scopes, str) else scopes)
    if unknown := given.difference(SCOPES):
        raise refusal("INVALID_FIELD", f"use {', '.join(SCOPES)}, not {next(iter(unknown))!r}", "scopes")
    return Caller(tenant, user, given)


# Every caller of a server without auth.
ANYONE = Caller("default", "default", frozenset(SCOPES), authenticated=False)
