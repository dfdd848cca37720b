"""The report's chart."""

from io import BytesIO

import polars as pl


def revenue_chart(daily: pl.DataFrame, odd: pl.DataFrame) -> bytes:
    """A PNG. It uses a Figure and not pyplot, which is not safe on a task's thread."""
    # Imported here, so that a resume that is past this task does not wait for it.
    from matplotlib import dates
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), dpi=200, layout="constrained")
    axes = figure.subplots()
    axes.bar(daily["day"].to_list(), daily["revenue"], color="#5b87a8")
    if not odd.is_empty():
        axes.bar(odd["day"].to_list(), odd["revenue"], color="#d4622a", label="Odd day")
    axes.axhline(daily["revenue"].median(), color="#333", linewidth=0.8, ls="--", label="Median")
    locator = dates.AutoDateLocator()
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, show_offset=False))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.01)
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    png = BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()
