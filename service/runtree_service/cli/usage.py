"""`runtree usage`."""

import csv
import sys
from enum import StrEnum
from typing import Annotated, Any

import typer

from runtree.v1.run_pb2 import Usage
from runtree.v1.usage_pb2 import GetUsageResponse
from runtree_service.cli import common
from runtree_service.cli.common import DEFAULT_SERVER, Json, Server, Tls, Token
from runtree_service.cli.render import printable
from runtree_service.cli.runs import print_table

app = typer.Typer()

TOKENS = ("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens", "reasoning_tokens")
FLAGS = ("estimated", "cost_incomplete")
# A spreadsheet would take a cell that starts with one of these for a formula.
FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


class Group(StrEnum):
    DAY = "day"
    AGENT = "agent"
    MODEL = "model"
    USER = "user"
    LABEL = "label"


@app.command()
@common.command
async def usage(
    by: Annotated[list[Group] | None, typer.Option(help="What to group by. Repeat it for more.")] = None,
    label: Annotated[str, typer.Option(help="Group by the values of this label.")] = "",
    first_day: Annotated[str, typer.Option("--from", help="A UTC day.", show_default="the last day")] = "",
    last_day: Annotated[str, typer.Option("--to", help="It is included.", show_default="today")] = "",
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Sum tokens and cost over a period of days, given as YYYY-MM-DD."""
    if as_json and as_csv:
        common.fail("give --json or --csv, not both")
    groups: list[Any] = list(
        dict.fromkeys(group.value for group in [*(by or ()), *[Group.LABEL] * bool(label)])
    )
    async with await common.connect(server, token, tls) as client:
        report = await client.usage(*groups, first_day=first_day, last_day=last_day, label=label)
    fields = ["label_value" if group == "label" else group for group in groups]
    rows = [([getattr(row, field) for field in fields], row.usage) for row in report.rows]
    if as_json:
        common.print_json(report)
    elif as_csv:
        _print_csv(fields, rows if fields else [([], report.total)])
    else:
        _print_table(groups, rows, report)


def _print_csv(fields: list[str], rows: list[tuple[list[str], Usage]]) -> None:
    # Text is quoted, or a spreadsheet that splits at semicolons would find new cells inside it.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    figures = [*TOKENS, "cost_micros", *FLAGS, "plain_cost_micros"]
    writer.writerow([*fields, *figures])
    for names, used in rows:
        writer.writerow([*map(_as_text, names), *(int(getattr(used, figure)) for figure in figures)])


def _as_text(text: str) -> str:
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text


def _print_table(groups: list[str], rows: list[tuple[list[str], Usage]], report: GetUsageResponse) -> None:
    names = [group.upper() for group in groups] or [""]
    counts = [name.removesuffix("_tokens").replace("_", " ").upper() for name in TOKENS]
    headers = [*names, *counts, "COST", "PLAIN COST"]
    lines = [[*(key or "-" for key in keys), *_figures(used)] for keys, used in rows]
    lines.append(["total", *[""] * (len(names) - 1), *_figures(report.total)])
    print_table([], False, headers, lines)
    print(f"{report.first_day} to {report.last_day}, UTC.")
    if report.HasField("max_cost_micros_per_day"):
        print(f"The tenant may spend {_dollars(report.max_cost_micros_per_day)} a day.")


def _figures(used: Usage) -> list[str]:
    notes = " (estimated)" * used.estimated + " (incomplete)" * used.cost_incomplete
    costs = [_dollars(used.cost_micros) + notes, _dollars(used.plain_cost_micros)]
    return [*(f"{getattr(used, name):,}" for name in TOKENS), *costs]


def _dollars(micros: int) -> str:
    return f"${micros // 10**6:,}.{micros % 10**6:06}"
