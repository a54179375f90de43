"""Times one layer's routed experts with our kernels (experts.cpp)."""

from harness import Json, Run
from sections.matmul import table_of

FIGURES = ("Distinct experts", "Reading them", "Routed experts", "With the shared one")
GOAL_ROWS, GOAL_SHARE = 16, 0.7


def our_times(run: Run) -> dict[tuple[str, int, str, int], Json]:
    """The figures by model, quantization group size, arithmetic and rows."""
    return {
        (model, int(group), arithmetic, int(rows)): dict(zip(FIGURES, map(float, figures), strict=False))
        for model, group, arithmetic, rows, *figures in table_of(run, "experts_benchmark", number_column=3)
    }


def grouped(run: Run) -> None:
    for (model, group, arithmetic, rows), figures in our_times(run).items():
        label = f"{model}, group {group}, {rows:,} in {arithmetic}"
        run.record(label, figures)
        if rows == GOAL_ROWS:
            share = figures["Reading them"] / figures["Routed experts"]
            run.record(label, {"Share of bandwidth": share, "Goal, share": GOAL_SHARE})
