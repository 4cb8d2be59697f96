"""Conditions and templates: what they give, and what they refuse."""

import tracemalloc

import pytest

from runtree import File
from runtree_service.teams.expressions import BadExpression, Evaluator, compiled
from runtree_service.teams.sandbox import steps_taken

VARIABLES = {
    "input": "Hello",
    "order": {"items": [{"name": "pot", "cents": 42}, {"name": "cup", "cents": 9}], "note": None},
    "many": list(range(2000)),
    "long": "a" * 100_000,
    "huge": 10**4000,
    "files": [File(b"x", name="a.txt")],
}


def value(template, **more):
    return Evaluator(VARIABLES).value(template, **more)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("", ""),
        ("plain\n", "plain\n"),
        ("{{ order.items[0] }}", {"name": "pot", "cents": 42}),
        (
            "Got {{ order.items[1] }}, {{ order.note }}, {{ true }}",
            'Got {"name": "cup", "cents": 9}, null, true',
        ),
        ("{{ 'é<' ~ [true] ~ 1 }}", "é<[true]1"),
        ("{{ order.items | map(attribute='cents') | sum * 2 % 100 }}", 2),
        ("{{ order.items | selectattr('cents', '>', 10) | map(attribute='name') | join(', ') }}", "pot"),
        ("{{ (order.items | sort(attribute='cents') | first).name | upper }}", "CUP"),
        (
            "{% for i in order.items if i.cents %}{{ loop.index }}. {{ i.name }} {% endfor %}",
            "1. pot 2. cup ",
        ),
        ("{% for k, v in order.items[1] | items %}{{ k }}={{ v }};{% endfor %}", "name=cup;cents=9;"),
        ("{% if draft is defined %}\nOld\n{% elif input %}\nNew\n{% endif %}\n", "New\n"),
        ("{{ draft.text | default('none yet') }}", "none yet"),
        ("{{ 'urgent' if order.note }}!", "!"),
        ("{{ input[1:3] }}{{ ' 7 ' | trim | int + 1 }}{{ 2.567 | round(1) }}", "el82.6"),
        ("{{ {'a': 'x,y' | split(',')} }}", {"a": ["x", "y"]}),
        ("{{ files[0].name }}", "a.txt"),
        ("{% raw %}{{ input }}{% endraw %}", "{{ input }}"),
    ],
)
def test_a_template_gives(template, expected):
    assert value(template) == expected


@pytest.mark.parametrize(
    "text", ["{{ 7 * 7 }}", "{% for %}", "{# x #}", "[1, 2]", "1 + 1", "%s {0}", "a\r\nb"]
)
def test_a_users_text_is_never_evaluated(text):
    assert value({"a": ["{{ item }}"], "b": "<{{ item }}>"}, item=text) == {"a": [text], "b": f"<{text}>"}
    assert Evaluator({"input": text, "same": text}).holds("input == same")


@pytest.mark.parametrize(
    "template",
    [
        "{{ inptu }}",
        "a {{ order.itmes }}",
        "{{ order.itmes == 1 }}",
        "{{ order.itmes is none }}",
        "{{ order.itmes | length }}",
        "{{ order.itmes[1:] }}",
        "{{ [order.itmes] }}",
        "{{ {'a': order.itmes} }}",
        "{{ order.items | map(attribute='nmae') }}",
        "{{ order.items | selectattr('nmae') }}",
        "{{ order.items | rejectattr('nmae', 'none') }}",
        "{% for x in order.itmes %}{% endfor %}",
        "{% if order.itmes %}{% endif %}",
        "{{ order.items[5] }}",
        "{{ input.__class__ }}",
        "{{ order.keys }}",
        "{{ files[0].read }}",
    ],
)
def test_a_name_that_is_not_there_is_an_error(template):
    with pytest.raises(BadExpression, match=r"there is no|is undefined"):
        value(template)


@pytest.mark.parametrize(
    ("template", "why"),
    [
        ("{{ 'a' * 10000000000 }}", "only numbers"),
        ("{{ '%9999999999d' % 1 }}", "only numbers"),
        ("{{ 9 ** 9 ** 9 }}", r"no `\*\*`"),
        ("{{ range(9) }}", "nothing can be called"),
        ("{{ input | center(9999999999) }}", "no filter 'center'"),
        ("{{ [input] | map('center', 9999999999) }}", "No filter named"),
        ("{% set a = 1 %}", "only tags"),
        ("{% include 'x' %}", "only tags"),
        ("{% for c in input %}{% endfor %}", "a list is needed"),
        ("{{ 'many' | int }}", "invalid literal"),
        ("{{ order == 'ok' }}", "different types"),
        ("{{ '3' != 3 }}", "different types"),
        ("{{ 3 in ['3'] }}", "different types"),
        ("{{ 3 not in {'3': 1} }}", "different types"),
        ("{{ 'nan' | float > 3 }}", "not a number"),
        ("{{ 1e308 * 10 }}", "not a number"),
        ("{{ self }}", "not data"),
        ("{{ " + "(" * 500 + "1" + ")" * 500 + " }}", "nested too deeply"),
    ],
)
def test_what_could_not_be_counted_or_would_be_a_guess_is_refused(template, why):
    with pytest.raises(BadExpression, match=why):
        compiled(template)
        value(template)


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in many %}{% for b in many %}{% for c in many %}{% endfor %}{% endfor %}{% endfor %}",
        "{% for a in many %}{{ long }}{% endfor %}",
        "{% for a in many %}{{ long[1:] | length }}{% endfor %}",
        "{{ long | replace('a', long) }}",
        "{{ many | join(long) }}",
        "{{ many | map('string') | map('replace', '', long) }}",
        "{{ many | select('in', many) }}",
        "{{ " + " * ".join(["huge"] * 20) + " }}",
    ],
)
def test_an_expression_that_runs_away_is_stopped_at_the_same_step_each_time(template):
    stopped_at = []
    for _ in range(2):
        with pytest.raises(BadExpression, match="it was stopped"):
            value(template)
        stopped_at.append(steps_taken.get())
    assert stopped_at[0] == stopped_at[1]


def test_a_huge_text_is_stopped_before_it_is_made():
    tracemalloc.start()
    try:
        with pytest.raises(BadExpression, match="it was stopped"):
            value("{{ long | replace('a', long[:300]) }}")
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_to_look_into_a_large_value_costs_no_more_than_into_a_small_one():
    def steps(size):
        Evaluator({"big": {"all": [1] * size}}).value("{{ big.all[0] }} of {{ big.all | length }}")
        return steps_taken.get()

    assert steps(100_000) == steps(1)


def test_a_condition_must_be_true_or_false():
    assert Evaluator({"n": 2}).holds("{{ n > 1 }}")
    assert not Evaluator({}).holds("review is defined and review.good")
    for condition in ("review", "not review", "review and true", "not (false or review)"):
        with pytest.raises(BadExpression, match="must give true or false, not 'no'"):
            Evaluator({"review": "no"}).holds(condition)
