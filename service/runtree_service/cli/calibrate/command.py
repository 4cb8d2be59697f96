"""Has the server decide each case, fits on one half of them, and reports on the other."""

import asyncio
import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from runtree import Client, Result
from runtree.agents.decisions import DECIDER, Decision, read
from runtree.errors import SetupError
from runtree_service.cli import common
from runtree_service.cli.common import DEFAULT_SERVER, Json, Server, Tls, Token
from runtree_service.cli.render import printable
from runtree_service.cli.runs import print_table

if TYPE_CHECKING:
    from runtree_service.cli.calibrate.cases import Case

app = typer.Typer()

FEWEST, MOST, AT_ONCE = 40, 10_000, 8


@app.command()
@common.command
async def calibrate(
    question: Annotated[Path, typer.Argument(help="YAML or JSON: `question`, and any `choices` or `scale`.")],
    cases: Annotated[Path, typer.Argument(help="CSV or JSONL: each case's `data` and right `answer`.")],
    model: Annotated[str, typer.Option(help="The model to measure.", show_default="the server's")] = "",
    samples: Annotated[int | None, typer.Option(help="As the question will be asked with.")] = None,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Fit a decision's probabilities to cases whose answers are known, and test the fit on held-out ones."""
    from runtree_service.cli.calibrate.cases import read_cases, read_question  # Slow to import.

    asked = read_question(question)
    by_data: dict[str, list[Case]] = {}
    for case in read_cases(cases, asked):
        by_data.setdefault(json.dumps(case.data, sort_keys=True), []).append(case)
    if not FEWEST <= len(by_data) <= MOST:
        common.fail(f"{cases}: it has {len(by_data):,} different cases: give from {FEWEST} to {MOST:,}")
    plain = asked.model_dump(include={"question", "choices", "scale"}, exclude_none=True)
    params = {"questions": {"case": plain}} | ({} if samples is None else {"samples": samples})
    async with await common.connect(server, token, tls) as client:
        results = await _decide_all(client, by_data, params, model, cases)
    decided = {data: read(result)["case"] for data, result in results.items() if not result.error}
    report = _report(by_data, decided, asked.options)
    report["cost_micros"] = sum(result.total_usage.cost_micros for result in results.values())
    print(json.dumps(report)) if as_json else _print(report)
    if not report["calibration"]:
        raise typer.Exit(1)


async def _decide_all(
    client: Client, by_data: "dict[str, list[Case]]", params: dict[str, Any], model: str, path: Path
) -> dict[str, Result]:
    """It starts no more after a failure."""
    results, left, failures = {}, iter(by_data.items()), list[str]()

    async def work() -> None:
        for data, (case, *_) in left:
            result = await client.run(DECIDER, params=params | {"data": case.data}, model=model)
            results[data] = result
            if result.structured is None and not (result.error and result.error.reason == "NO_DECISION"):
                failures.append(f"{path}:{case.line}: run {result.run_id}: {result.error or result.status}")
            if failures:
                raise SetupError(failures[0])

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    return results


def _report(
    by_data: "dict[str, list[Case]]", decided: dict[str, Decision], options: list[str]
) -> dict[str, Any]:
    from runtree_service.agents.decisions import figures
    from runtree_service.cli.calibrate import fitting

    bases = Counter(decision.basis for decision in decided.values())
    basis = max(bases, key=bases.__getitem__, default="")
    # By hash, so the file's order does not matter, and no data is on both sides.
    alike = sorted((data for data in decided if decided[data].basis == basis), key=figures.digest)
    if len(alike) < FEWEST:
        raise SetupError(
            f"the model answered only {len(alike)} cases in the same way, and {FEWEST} are needed"
        )
    fitted, held_out = (
        [
            ([*map(decided[data].probabilities.__getitem__, options)], c.answer)
            for data in half
            for c in by_data[data]
        ]
        for half in (alike[::2], alike[1::2])
    )
    temperature = fitting.fit(fitted)
    before, after = fitting.measure(held_out, 1), fitting.measure(held_out, temperature)
    return {
        "model": decided[alike[0]].model,
        "source": decided[alike[0]].source,
        "fitted": len(fitted),
        "held_out": len(held_out),
        "left_out": sum(map(len, by_data.values())) - len(fitted) - len(held_out),
        "temperature": temperature,
        "before": before,
        "after": after,
        "calibration": figures.calibration(temperature, basis)
        if after["log_loss"] < before["log_loss"]
        else None,
    }


def _print(report: dict[str, Any]) -> None:
    print(
        printable(
            "{model}, from {source}: fitted on {fitted:,} cases, tested on {held_out:,} others.".format(
                **report
            )
        )
    )
    if report["left_out"]:
        print(
            f"{report['left_out']:,} are left out: they got no decision, or one from another source or model."
        )
    rows = [[side, *(f"{figure:.3f}" for figure in report[side].values())] for side in ("before", "after")]
    print_table([], False, ["", "ACCURACY", "CALIBRATION ERROR", "LOG LOSS"], rows)
    if report["calibration"]:
        print(f'Add this to the question:\ncalibration: "{report["calibration"]}"')
    else:
        print("The fit does no better on the held-out cases, so there is no calibration.")
