"""A quarter's sales, from the raw export to a report in somebody's inbox.

    towpath run examples/sales_report.py --set source=sales.csv --set out=out

With no `source` it makes a synthetic quarter. With `--set smtp=HOST:PORT` it sends the mail, and
otherwise it leaves it in `out` as report.eml.
"""

import json
import smtplib
import sqlite3
from email import message_from_bytes, policy
from pathlib import Path

import polars as pl
from sales.chart import revenue_chart
from sales.fields import typed
from sales.page import mail_message, report_page
from sales.sources import read_sales
from sales.synthetic import synthetic_quarter

from towpath import DAG, Fatal, get_runtime, retry_policy

ODD_SCORE = 3.5

flow = DAG(name="sales_report")

# A file may still be on its way, a database locked, a mail server restarting.
when_unavailable = retry_policy(
    max_retries=3, base_delay=0.5, retry_on=(OSError, EOFError, sqlite3.OperationalError)
)


@flow.task(retry_policy=when_unavailable)
def extract(source: Path | None = None, table: str | None = None) -> pl.DataFrame:
    return synthetic_quarter() if source is None else read_sales(Path(source), table)


@flow.task
def clean(extract, date_order: str | None = None, decimal: str | None = None) -> pl.DataFrame:
    """Sales only: returns, write-offs and free samples are left out."""
    sales = typed(extract, date_order, decimal).filter(pl.col("quantity") > 0, pl.col("price") > 0)
    if sales.is_empty():
        raise Fatal(f"None of the {extract.height:,} rows has a positive quantity and price.")
    return sales.with_columns(revenue=pl.col("quantity") * pl.col("price"))


@flow.task
def statistics(extract, clean) -> dict:
    return {
        "rows_read": extract.height,
        "rows": clean.height,
        "revenue": round(clean["revenue"].sum(), 2),
        "daily": revenue_by(clean, "day").sort("day"),
        "products": revenue_by(clean, "product").head(8),
        "countries": revenue_by(clean, "country").head(8),
    }


@flow.task
def anomalies(statistics) -> pl.DataFrame:
    """Days with a modified z-score beyond ±3.5, which a few huge days cannot mask."""
    daily = statistics["daily"]
    deviation = daily["revenue"] - daily["revenue"].median()
    # If most days are exactly alike, the median deviation is 0 and the mean stands in for it.
    spread = deviation.abs().median() / 0.6745 or deviation.abs().mean() * 1.2533 or 1.0
    return daily.with_columns(score=deviation / spread).filter(pl.col("score").abs() > ODD_SCORE)


@flow.task(when=lambda anomalies: not anomalies.is_empty())
def odd_days(clean, anomalies) -> list[dict]:
    days = []
    for odd in anomalies.iter_rows(named=True):
        sales = clean.filter(pl.col("day") == odd["day"])
        invoices, products = revenue_by(sales, "invoice"), revenue_by(sales, "product")
        days.append(odd | {"invoices": invoices.head(3), "products": products.head(3)})
        get_runtime().progress(len(days), anomalies.height)
    return days


@flow.task
def chart(statistics, anomalies) -> bytes:
    return revenue_chart(statistics["daily"], anomalies)


@flow.task
def report(statistics, anomalies, odd_days, chart, source: Path | None = None, out: Path = "out"):
    summary = {
        "rows": statistics["rows"],
        "revenue": statistics["revenue"],
        "anomalies": [day.isoformat() for day in anomalies["day"].sort()],
        "rows_read": statistics["rows_read"],
        "trading_days": statistics["daily"].height,
    }
    origin = "synthetic data" if source is None else Path(source).name
    page = report_page(statistics, odd_days or [], chart, origin)
    Path(out).mkdir(parents=True, exist_ok=True)
    Path(out, "report.html").write_text(page, encoding="utf-8")
    Path(out, "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    return {"summary": summary, "page": page}


@flow.task
def mail(report, sender: str = "reports@example.com", to: str = "sales@example.com") -> bytes:
    # A crash just after sending sends again. With the same Message-ID, a mailbox can drop it.
    return mail_message(report["summary"], report["page"], sender, to, get_runtime().run_id)


@flow.task(retry_policy=when_unavailable)
def send(mail, smtp: str | None = None, out: Path = "out") -> str:
    if smtp is None:
        Path(out, "report.eml").write_bytes(mail)
        return f"saved as {Path(out, 'report.eml')}"
    with smtplib.SMTP(smtp, timeout=30) as server:
        refused = server.send_message(message_from_bytes(mail, policy=policy.SMTP))
    if refused:
        raise Fatal(f"The mail was sent, but not to {', '.join(refused)}: {refused}")
    return f"sent through {smtp}"


def revenue_by(sales: pl.DataFrame, column: str) -> pl.DataFrame:
    totals = sales.drop_nulls(column).group_by(column).agg(pl.col("revenue").sum().round(6))
    return totals.sort("revenue", column, descending=[True, False])
