"""Results as Markdown tables and an SVG chart."""

from collections.abc import Iterable, Sequence
from typing import TypedDict

from cases import CASES
from contenders import PEERS, VARIANTS


class Result(TypedDict, total=False):
    us: float
    error: float  # of the worst row, relative to its length
    note: str  # in place of both


Results = dict[str, dict[str, Result]]


def _microseconds(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def _cell(result: Result | None, *, with_error: bool = False) -> str:
    if result is None or "us" not in result:
        return "" if result is None else result["note"]
    return _microseconds(result["us"]) + (f" ({result['error']:.2%})" if with_error else "")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---", *["---:"] * (len(header) - 1)], *rows])


def tables(results: Results) -> str:
    goals = {case.name: f"{case.goal_us:,}" if case.goal_us else "" for case in CASES}
    everyone, ours = ["ampflash", *PEERS], ["ampflash", *VARIANTS]
    beside_peers = _table(
        ["Microseconds", "Goal", *everyone],
        ([case, goals[case], *(_cell(row.get(name)) for name in everyone)] for case, row in results.items()),
    )
    variants = _table(
        ["Microseconds (worst row's error)", *ours],
        ([case, *(_cell(row.get(name), with_error=True) for name in ours)] for case, row in results.items()),
    )
    return f"{beside_peers}\n\n{variants}"


def chart(results: Results, card: str) -> str:
    """One bar for each case: the fastest peer's time over ours."""
    left, unit, pitch, top = 190, 110, 24, 44
    bars = []
    for case, row in results.items():
        peers = [(row[name]["us"], name) for name in PEERS if "us" in row.get(name, {})]
        if peers and "us" in row.get("ampflash", {}):
            bars.append((case, min(peers)[0] / row["ampflash"]["us"], min(peers)[1]))
    longest = 4  # a longer bar is cut, and only its label tells
    width, height = left + longest * unit + 170, top + pitch * len(bars) + 12
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="12" y="24" font-weight="bold">Speed over the fastest peer, {card}</text>',
    ]
    for index, (case, ratio, peer) in enumerate(bars):
        y, length = top + pitch * index, round(min(ratio, longest) * unit)
        parts += [
            f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{case}</text>',
            f'<rect x="{left}" y="{y}" width="{length}" height="17" fill="{"#2b6cb0" if ratio >= 1 else "#c05621"}"/>',
            f'<text x="{left + max(length, unit) + 6}" y="{y + 13}">{ratio:.2f}x {peer}</text>',
        ]
    parts.append(f'<path d="M{left + unit} {top - 6}V{height - 10}" stroke="black" stroke-dasharray="3"/>')
    return "\n".join([*parts, "</svg>\n"])
