"""Draws the manual's bar charts from the JSON file that measure.py writes."""

from html import escape
from typing import Any

MARGIN, PANEL_WIDTH, PITCH = 20, 420, 22
BOLD, QUIET = 'font-weight="bold"', 'fill="#4a5568"'
PEERS = ("FlashAttention-2", "FlexAttention", "vLLM Triton", "FlashInfer")
# Each panel: its title, its unit, the section of the JSON file that it draws, and the measurement within that section.
PANELS = (
    ("16 rows at 1K; only ampflash also drafts", "ms", "llama.cpp", "16 rows at 1K, ms"),
    ("One token without a drafter, at 1K", "ms", "llama.cpp", "1 row at 1K, ms"),
    ("Global attention: 16 rows, at 32K", "µs", "attention", "Verify global 32K"),
    ("The drafter's attention: 16 rows, at 32K", "µs", "attention", "z-lab draft 16 x 32K"),
    ("Global attention in prefill: 2K rows, at 16K", "µs", "attention", "Prefill global"),
    ("A layer's int4 matmuls: 16 rows", "µs", "marlin", "16"),
)

Json = dict[str, Any]


def number(value: float) -> str:
    """Formats a number with three significant digits, or as a whole number from 100 up."""
    return f"{value:,.0f}" if isinstance(value, int) or value >= 99.95 else f"{value:#.3g}"


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words, quote=False)}</text>'


def bar(x: int, y: int, name: str, length: float, label: str, *, ours: bool) -> str:
    box = f'<rect x="{x}" y="{y}" width="{length:.1f}" height="16" fill="{"#2b6cb0" if ours else "#a0aec0"}"/>'
    return text(x - 8, y + 13, name, 'text-anchor="end"') + box + text(x + length + 6, y + 13, label)


def svg(width: int, height: int, parts: list[str]) -> str:
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="sans-serif" font-size="13">\n<rect width="{width}" height="{height}" fill="white"/>'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def attention_times(row: Json) -> dict[str, float]:
    return {who: float(cell["us"]) for who, cell in row.items() if who in ("ampflash", *PEERS)}


def times_in(sections: Json, name: str, key: str) -> dict[str, float]:
    """One measurement's time for each engine or kernel. Empty unless both ampflash and a competitor have one."""
    rows = sections.get(name, {}).get("rows", {})
    if name == "attention":
        times = attention_times(rows.get(key, {}))
    else:
        times = {who: row[key] for who, row in rows.items() if key in row}
    return times if {who.startswith("ampflash") for who in times} == {True, False} else {}


def headline(sections: Json) -> str:
    parts = [
        text(MARGIN, 30, "Gemma-4-31B in int4: time taken, so shorter is better", f'font-size="17" {BOLD}'),
        text(MARGIN, 51, "With random weights, and all held to Ampere's instructions. Each panel is one run.", QUIET),
    ]
    panels = [(*panel[:3], times) for panel in PANELS if (times := times_in(sections, *panel[2:]))]
    top = 86
    for pair in (panels[first : first + 2] for first in range(0, len(panels), 2)):
        for left, (title, unit, name, times) in zip((MARGIN, MARGIN + PANEL_WIDTH), pair, strict=False):
            parts += text(left, top, title, BOLD), text(left, top + 17, sections[name]["card"], QUIET)
            for place, who in enumerate(sorted(times, key=times.get)):
                length, label = 210 * times[who] / max(times.values()), f"{number(times[who])} {unit}"
                parts.append(bar(left + 125, top + 26 + PITCH * place, who, length, label, ours="ampflash" in who))
        top += PITCH * max(len(times) for *_, times in pair) + 54
    return svg(MARGIN + 2 * PANEL_WIDTH, top - MARGIN, parts)


def attention(sections: Json) -> str:
    """Draws our attention's speed-up over the fastest other kernel, for each case. Bars are clipped at 4x."""
    left, unit, top = 190, 110, 44
    parts = [text(12, 24, f"Speed over the fastest peer, {sections['attention']['card']}", BOLD)]
    for case in sections["attention"]["rows"]:
        if times := times_in(sections, "attention", case):
            ours, peer = times.pop("ampflash"), min(times, key=times.get)
            ratio = times[peer] / ours
            parts.append(bar(left, top, case, unit * min(ratio, 4), f"{ratio:.2f}x {peer}", ours=ratio >= 1))
            top += PITCH
    parts.append(f'<path d="M{left + unit} 38V{top}" stroke="black" stroke-dasharray="3"/>')
    return svg(left + 4 * unit + 170, top + 12, parts)
