"""Has the server decide each case, fits on one half of them, and reports on the other."""

import asyncio
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from runtree import Budget, Client
from runtree.agents.decisions import DECIDER, Decision, read
from runtree.errors import SetupError
from runtree_service.cli import common
from runtree_service.cli.common import DEFAULT_SERVER, Json, Server, Tls, Token
from runtree_service.cli.purse import Purse
from runtree_service.cli.render import printable
from runtree_service.cli.runs import print_table

if TYPE_CHECKING:
    from runtree_service.cli.calibrate.cases import Case

    ByData = dict[str, list[Case]]

app = typer.Typer()

FEWEST, MOST, AT_ONCE = 40, 10_000, 8
AMOUNT: dict[str, Any] = {"min": 0, "max": 2**63 - 1, "show_default": False}


@app.command()
@common.command
async def calibrate(
    question: Annotated[Path, typer.Argument(help="YAML or JSON: `question`, and any `choices` or `scale`.")],
    cases: Annotated[Path, typer.Argument(help="CSV or JSONL: each case's `data` and right `answer`.")],
    model: Annotated[str, typer.Option(help="The model to measure.", show_default="the server's")] = "",
    samples: Annotated[int | None, typer.Option(help="As the question will be asked with.")] = None,
    max_tokens: Annotated[int, typer.Option(help="The budget of all cases together.", **AMOUNT)] = 0,
    max_cost_micros: Annotated[int, typer.Option(help="The same, in millionths of a dollar.", **AMOUNT)] = 0,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Fit a decision's probabilities to cases whose answers are known, and test the fit on held-out ones."""
    from runtree_service.agents.decisions.figures import digest  # Slow to import.
    from runtree_service.cli.calibrate.cases import read_cases, read_question

    asked = read_question(question)
    by_data: ByData = {}
    for case in read_cases(cases, asked):
        by_data.setdefault(digest(json.dumps(case.data, sort_keys=True)), []).append(case)
    if not FEWEST <= len(by_data) <= MOST:
        common.fail(f"{cases}: it has {len(by_data):,} different cases: give from {FEWEST} to {MOST:,}")
    # By hash, so that the file's order decides neither the two halves nor what a budget leaves out.
    by_data = dict(sorted(by_data.items()))
    purse = Purse(Budget(max_tokens=max_tokens, max_cost_micros=max_cost_micros))
    plain = asked.model_dump(include={"question", "choices", "scale"}, exclude_none=True)
    params = {"questions": {"case": plain}} | ({} if samples is None else {"samples": samples})
    async with await common.connect(server, token, tls) as client:
        found = await _decide_all(client, by_data, params, model, purse, cases)
    if len(found) < len(by_data):
        ran_out = f"the budget ran out after {len(found):,} of {len(by_data):,} cases"
        if len(found) < FEWEST:
            common.fail(f"{ran_out}, and {FEWEST} are needed")
        print(ran_out, file=sys.stderr)
    decided = {data: decision for data, decision in sorted(found.items()) if decision is not None}
    report = _report(by_data, decided, asked.options)
    report["cost_micros"] = purse.spent["max_cost_micros"]
    print(json.dumps(report)) if as_json else _print(report)
    if not report["calibration"]:
        raise typer.Exit(1)


async def _decide_all(
    client: Client, by_data: "ByData", params: dict[str, Any], model: str, purse: Purse, path: Path
) -> dict[str, Decision | None]:
    """Those that the budget has paid for. It starts no more after a failure."""
    found: dict[str, Decision | None] = {}
    failures: list[str] = []

    async def work(left: Iterator[str], parts: int) -> None:
        for data in left:
            case = by_data[data][0]
            with purse.share(parts, Budget()) as budget:
                if budget is None or failures:
                    return
                given = params | {"data": case.data}
                result = await client.run(DECIDER, params=given, model=model, budget=budget)
                purse.count(result.total_usage)
            reason = result.error.reason if result.error else ""
            if reason in ("TOKEN_BUDGET", "COST_BUDGET"):
                return
            if result.structured is None and reason != "NO_DECISION":
                failures.append(f"{path}:{case.line}: run {result.run_id}: {result.error or result.status}")
            else:
                found[data] = None if reason else read(result)["case"]

    for parts in (AT_ONCE, 1):  # One for which a share was too small may still fit in all that is left.
        left = iter([data for data in by_data if data not in found])
        await asyncio.gather(*(work(left, parts) for _ in range(parts)))
    if failures:
        raise SetupError(failures[0])
    return found


def _report(by_data: "ByData", decided: dict[str, Decision], options: list[str]) -> dict[str, Any]:
    from runtree_service.agents.decisions import figures
    from runtree_service.cli.calibrate import fitting

    bases = Counter(decision.basis for decision in decided.values())
    basis = max(bases, key=bases.__getitem__, default="")
    alike = [data for data in decided if decided[data].basis == basis]
    if len(alike) < FEWEST:
        raise SetupError(
            f"the model answered only {len(alike)} cases in the same way, and {FEWEST} are needed"
        )
    shares = {data: [decided[data].probabilities[option] for option in options] for data in alike}
    fitted, held_out = (
        [(shares[data], case.answer) for data in half for case in by_data[data]]
        for half in (alike[::2], alike[1::2])
    )
    temperature = fitting.fit(fitted)
    before, after = fitting.measure(held_out, 1), fitting.measure(held_out, temperature)
    is_better = after["log_loss"] < before["log_loss"]
    return {
        "model": decided[alike[0]].model,
        "source": decided[alike[0]].source,
        "fitted": len(fitted),
        "held_out": len(held_out),
        "left_out": sum(map(len, by_data.values())) - len(fitted) - len(held_out),
        "temperature": temperature,
        "before": before,
        "after": after,
        "calibration": figures.calibration(temperature, basis) if is_better else None,
    }


def _print(report: dict[str, Any]) -> None:
    heading = "{model}, from {source}: fitted on {fitted:,} cases, tested on {held_out:,} others."
    print(printable(heading.format(**report)))
    if report["left_out"]:
        print(
            f"{report['left_out']:,} are left out: they got no decision, or one of another source or model."
        )
    rows = [[side, *(f"{figure:.3f}" for figure in report[side].values())] for side in ("before", "after")]
    print_table([], False, ["", "ACCURACY", "CALIBRATION ERROR", "LOG LOSS"], rows)
    if report["calibration"]:
        print(f'Add this to the question:\ncalibration: "{report["calibration"]}"')
    else:
        print("The fit does no better on the held-out cases, so there is no calibration.")
