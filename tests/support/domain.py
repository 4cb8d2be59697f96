"""A tree and its rules, with no store and no clock."""

from contextlib import contextmanager
from fractions import Fraction

import pytest

from runtree import RuntreeError
from runtree.v1 import event_pb2 as ev
from runtree.v1 import run_pb2 as pb
from runtree.v1.action_pb2 import Action
from runtree.v1.store_pb2 import Command
from runtree.values import to_payload
from runtree_service.domain import views
from runtree_service.domain.calls.calls import Calls
from runtree_service.domain.children import family, terms
from runtree_service.domain.commands import actions, commands
from runtree_service.domain.commands.access import SCOPES
from runtree_service.domain.fold import fold
from runtree_service.domain.questions import questions
from runtree_service.domain.rules.rules import Limits, ModelFacts, Profile, Rules

START = 10**15
HOUR, DAY = 3600, 86_400
MODEL = ModelFacts(
    context_window=1000, max_output_tokens=100, cost=lambda read, written: Fraction(read + written)
)
RUNNERS = {"external": ev.RUNNER_EXTERNAL, "code": ev.RUNNER_CODE, "worker": ev.RUNNER_WORKER}


class OneModel:
    def resolve(self, name):
        return "loopback:fake"

    def identify(self, api, name, url):
        return "loopback:fake"

    def price(self, model, usage):
        return usage.input_tokens + usage.output_tokens

    def bill(self, model, settle):
        return model, settle.usage.input_tokens + settle.usage.output_tokens

    def caches(self, model, url, limit):
        return False

    def facts(self, model):
        return MODEL


class World:
    """Keyword arguments are limits."""

    def __init__(self, agent="external", spec=None, policy=None, **limits):
        agents = {name: Profile(name=name, runner=runner) for name, runner in RUNNERS.items()}
        agents["model"] = Profile(name="model", runner=ev.RUNNER_MODEL, spawnable=("model", *RUNNERS))
        self.rules = Rules(Limits(**limits), agents, OneModel(), spawn_policy=pb.SpawnPolicy(**policy or {}))
        self.tree = fold("t")
        self.tree.advance(START)
        root = terms.for_root(pb.RunSpec(agent=agent, **spec or {}), self.rules, "tenant", "user")
        self.root = family.begin(self.tree, None, root)

    def wait(self, seconds):
        self.tree.advance(self.tree.now + round(seconds * 1e6))

    def command(self, run, **fields):
        return commands.handle(self.tree, Command(run_id=run.id, **fields), self.rules, {})

    def act(self, run, **fields):
        actions.act(self.tree, run, Action(**fields), self.rules, {})

    def call(self, run, **fields):
        """Makes the code's next call, and gives a function that tells its outcome, or None while it waits."""
        number = len(run[Calls].numbered) + 1
        self.act(run, call=number, **fields)
        call = run[Calls].numbered[number]
        return lambda: call.answer and views.outcome(run, call)

    def spawn(self, run, *specs, mode="wait"):
        """Children of the agent `code`, unless a spec names another."""
        children = [{"spec": {"agent": "code"} | spec} for spec in specs]
        self.call(run, spawn={"children": children, "mode": f"SPAWN_MODE_{mode.upper()}"})
        return run.children[-len(specs) :]

    def send(self, run, text="", **fields):
        return self.command(run, send={"text": text, **fields}, user="user").sent

    def questions(self):
        """The open ones."""
        return [asked.question for run in self.tree.runs.values() for asked in questions.open_ones(run)]

    def answer(self, question, value=None, approve=True, user="user", comment=""):
        answer = {"question_id": question.question_id, "approve": approve, "comment": comment}
        answer["value_payload"] = None if value is None else to_payload(value, "value")
        return self.command(self.tree.run(question.run_id), answer=answer, user=user, scopes=SCOPES).answer

    @contextmanager
    def refuses(self, reason, words=None):
        """Expects a refusal that records nothing."""
        version = self.tree.version
        with pytest.raises(RuntreeError, match=words) as raised:
            yield
        assert (raised.value.reason, self.tree.version) == (reason, version)

    @property
    def log(self):
        """As the store would give it back."""
        self.tree.flush_drafts()
        return [ev.RunEvent.FromString(event.SerializeToString()) for event in self.tree.pending]
