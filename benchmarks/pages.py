"""Rewrites the manual's speed tables and charts from docs/measurements.json, and its projection from projection.py.

A table stands between the lines `<!-- table: NAME -->` and `<!-- end -->`, in the README or any page under docs/.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import charts
import projection
from charts import Json, number

DOCS = Path(__file__).resolve().parents[1] / "docs"
PROJECTIONS = {
    "projection": ("Tokens a second, projected", projection.decoding),
    "projection-rounds": ("Milliseconds, projected", projection.rounds),
    "projection-bounds": ("Milliseconds, projected", projection.bounds),
    "projection-prefill": ("Tokens a second, projected", projection.prefill),
}
FIRST_HEADINGS = dict.fromkeys(("rounds", "long-context", "qwen", "26b", "35b"), "Context") | {"streams": "Streams"}
FIRST_HEADINGS |= dict.fromkeys(("memory", "qwen-memory", "26b-memory", "35b-memory"), "Cache")
FIRST_HEADINGS |= {"drafting": "16 rows as a", "attention": "Microseconds", "attention-variants": "Microseconds"}
FIRST_HEADINGS |= dict.fromkeys(("matmul", "gguf-matmul", "marlin", "humming"), "Microseconds, by rows")
FIRST_HEADINGS |= {"masks": "Milliseconds"}
FIRST_HEADINGS |= dict.fromkeys(("expert-matmul", "expert-humming"), "Microseconds, by model and rows")


def cell(value: float | str | Json) -> str:
    if isinstance(value, dict):
        return number(value["us"]) + (f" ({value['error']:.2%})" if "error" in value else "")
    return value if isinstance(value, str) else number(value)


def table(first_heading: str, rows: Json) -> str:
    columns = [name for name in dict.fromkeys(name for row in rows.values() for name in row) if name[:4] != "Goal"]
    lines = [[first_heading, *columns], ["---", *["---:"] * len(columns)]]
    lines += ([label, *(cell(row.get(name, "")) for name in columns)] for label, row in rows.items())
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def caption(section: Json) -> str:
    power = f" at {section['power_limit']}" if section.get("power_limit") else ""
    settings = (f"`{name}={value}`" for name, value in section.get("settings", {}).items())
    peers = (f"{name} {it}" for name, it in section["versions"].items() if name not in ("python", "ampflash", "cuda"))
    facts = filter(None, (section.get("model"), *settings, *peers, f"{section['date']}, commit {section['commit']}"))
    notes = list(section.get("notes", []))
    if missing := [*section["skipped"], *section["failed"]]:
        notes.append(f"Not measured: {'; '.join(missing)}.")
    return " ".join([f"**{section['card']}**{power}; {'; '.join(facts)}.", *notes])


def render(name: str, sections: Json) -> str:
    if name in PROJECTIONS:
        first_heading, rows = PROJECTIONS[name]
        return table(first_heading, rows())
    section = sections.get(name, {})
    if not (rows := section.get("rows")):
        return "Not yet measured on a card."
    if section.get("checks") == "failed" or section.get("quick"):
        sys.exit(f"The figures of {name} come from a --quick run, or one whose outputs were wrong.")
    if name == "attention":  # without the errors, which only its variants' table shows
        rows = {case: charts.attention_times(row) for case, row in rows.items()}
    return f"{table(FIRST_HEADINGS.get(name, ''), rows)}\n\n{caption(section)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file would change")
    parser.add_argument("--from", dest="file", type=Path, default=DOCS / "measurements.json", help="another such file")
    given = parser.parse_args()
    sections = json.loads(given.file.read_bytes())
    wanted = {
        DOCS / "headline.svg": charts.headline(sections),
        DOCS / "attention-speed.svg": charts.attention(sections),
    }
    for page in (DOCS.parent / "README.md", *DOCS.rglob("*.md")):
        wanted[page] = re.sub(
            r"(?ms)^(<!-- table: (\S+) -->)$.*?^(<!-- end -->)$",
            lambda found: f"{found[1]}\n{render(found[2], sections)}\n{found[3]}",
            page.read_text(encoding="utf-8"),
        )
    stale = {path: content for path, content in wanted.items() if path.read_text(encoding="utf-8") != content}
    if stale and given.check:
        sys.exit(f"Run `python benchmarks/pages.py` to update {', '.join(path.name for path in stale)}.")
    for path, content in stale.items():
        path.write_text(content, encoding="utf-8")


if __name__ == "__main__":
    main()
