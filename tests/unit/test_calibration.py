"""Files of labelled cases, and the fit of a temperature."""

import math
import random

import pytest

from runtree import SetupError
from runtree_service.agents.decisions.figures import scaled
from runtree_service.agents.decisions.questions import Question
from runtree_service.cli.calibrate.cases import read_cases, read_question
from runtree_service.cli.calibrate.fitting import fit, measure

YES_OR_NO = Question(question="Is it?")
CASES = [('Café, "late"\nagain', 0), ("two; three", 1)]
CSV = 'data,answer\n"Café, ""late""\nagain",yes\ntwo; three,no\n'
JSONL = '{"data": "Café, \\"late\\"\\nagain", "answer": true}\n{"data": "two; three", "answer": "no"}\n'


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        JSONL,
        *("\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n" for text in (CSV, JSONL)),
        "\n\n" + JSONL.replace("}\n", "}\n \n").replace("true", "1").replace('"data"', '"id": 1, "Data"'),
        'sep=;\nId;Answer;Data;\n1;TRUE;"Café, ""late""\nagain";\n;;;\n2;FALSE;"two; three";',
        'Tickets of May\t\n\n Data \t Answer\n"Café, ""late""\nagain"\t Yes \ntwo; three \tN\n',
        'data, answer\n"Café, ""late""\nagain", "y"\ndata,answer\ntwo; three, 0\n',
    ],
)
def test_cases_load_alike_however_they_were_saved(saved, text):
    assert [(case.data, case.answer) for case in read_cases(saved(text), YES_OR_NO)] == CASES


@pytest.mark.parametrize(
    ("content", "mistakes"),
    [
        (
            CSV + "\nthree,maybe\n,yes\nfour\n",
            ["6: the answer 'maybe'", "7: it has no `data`", "8: it has no"],
        ),
        (CSV + "three, four,yes\n", ["5: it has more cells than the header"]),
        (CSV + '"three,yes\nfour,no\n', ["5: a quoted cell does not end"]),
        ("text,label\none,yes\n", ["1: the header must have"]),
        ("data,answer,answer\none,yes,no\n", ["1: the header must have"]),
        ("", ["1: the header must have"]),
        (CSV.encode("cp1252"), ["2: is not UTF-8"]),
        (
            JSONL + '\n{"data": 1,\n[]\n{"data": NaN, "answer": 1}',
            ["4: Expecting", "5: each line", "6: Out of"],
        ),
    ],
)
def test_each_mistake_in_the_cases_is_named_with_its_line(saved, content, mistakes):
    with pytest.raises(SetupError) as raised:
        read_cases(path := saved(content), YES_OR_NO)
    for line, mistake in zip(str(raised.value).splitlines(), mistakes, strict=True):
        assert line.startswith(f"{path}:{mistake}")


def test_answers_are_read_as_their_question_has_them(saved):
    question = read_question(saved("\ufeff---\r\nquestion: Which?\r\nchoices: [no, 007, true]\r\n"))
    assert question.options == ["no", "007", "true"]
    assert [case.answer for case in read_cases(saved("data,answer\na,007\nb,TRUE\nc,No"), question)] == [
        1,
        2,
        0,
    ]
    question = read_question(saved('{\n\t"question": "How good?",\n\t"scale": [0, 10]\n}'))
    assert [case.answer for case in read_cases(saved("data,answer\na,1\nb,10.0\nc,0"), question)] == [
        1,
        10,
        0,
    ]


@pytest.mark.parametrize(
    ("text", "mistake"),
    [
        ("question: Which?\n\nchoises: [a, b]", "3: choises: unknown key: did you mean `choices`"),
        ("question: Which?\nchoices: [a, b\n", "3: expected"),
        ("question: Is it about issue #12?", "1: YAML cuts this text"),
        ("question: a\nquestion: b", "2: 'question' is already given"),
        ("Is it?", "1: begin with `question:`"),
    ],
)
def test_a_mistake_in_the_question_is_named_with_its_line(saved, text, mistake):
    with pytest.raises(SetupError, match=mistake):
        read_question(saved(text))


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_the_fit_finds_the_temperature_that_the_answers_were_drawn_at(temperature):
    draw, cases = random.Random(1), []
    for _ in range(1500):
        shares = scaled([math.exp(draw.gauss(0, 2)) for _ in range(3)], 1)
        cases.append((shares, draw.choices(range(3), scaled(shares, temperature))[0]))
    assert fit(cases) == pytest.approx(temperature, rel=0.15)


def test_cases_that_are_all_right_do_not_make_a_model_certain():
    assert max(scaled([0.9, 0.1], fit([([0.9, 0.1], 0)] * 20))) == pytest.approx(21 / 22, abs=1e-3)


def test_the_calibration_error_is_the_gap_between_confidence_and_accuracy_in_each_tenth():
    cases = [([0.95, 0.05], 0), ([0.05, 0.95], 0), ([0.65, 0.35], 0), ([1.0, 0.0], 0)]
    loss = -math.log(0.95 * 0.05 * 0.65) / 4
    expected = {"accuracy": 0.75, "calibration_error": (0.9 + 0.35) / 4, "log_loss": loss}
    assert measure(cases, 1) == pytest.approx(expected)
