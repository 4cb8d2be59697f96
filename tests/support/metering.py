"""For tests of the meter."""

from runtree import RuntreeError
from runtree.metered.accounts import Account
from runtree.v1.action_pb2 import Action, Grant, Reserve
from runtree_service.domain.commands import metering
from tests.support.domain import MODEL


class Books(Account):
    """Grants the same to each request, and never has room for more."""

    refuses_cut_replies = True

    def __init__(self, trusts_counts=False, **grant):
        super().__init__({})
        self.trusts_counts, self.counted = trusts_counts, []
        self.grant, self.reserves, self.settles, self.was_asked_for_more = Grant(**grant), [], [], False

    async def reserve(self, request):
        if request.whole:
            self.was_asked_for_more = True
            raise RuntreeError("TOKEN_BUDGET", "it is used up")
        if request.can_count and self.trusts_counts:
            raise RuntreeError("COUNT_FIRST", "count it")
        self.reserves.append(request)
        return self.grant

    def settle(self, settle):
        self.settles.append(settle)


def request_model(world, run, input_tokens):
    """Whether a model agent's call gets its room."""
    action, call = (
        Action(reserve=Reserve(input_tokens=input_tokens)),
        metering.OwnCall("loopback:fake", MODEL),
    )
    return metering.reserve(world.tree, run, action, world.rules, call).granted
