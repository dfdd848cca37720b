"""The report's page and its mail, each filled into a template beside this file."""

from base64 import b64encode
from email import policy, utils
from email.message import EmailMessage
from hashlib import sha256
from html import escape
from pathlib import Path
from string import Template

import polars as pl


def report_page(statistics: dict, odd_days: list[dict], chart: bytes, origin: str) -> str:
    days, total = statistics["daily"]["day"], statistics["revenue"]
    return template("report.html").substitute(
        period=f"{days.min():%d %B %Y} to {days.max():%d %B %Y}",
        origin=escape(origin),
        revenue=f"{total:,.2f}",
        rows=f"{statistics['rows']:,}",
        rows_read=f"{statistics['rows_read']:,}",
        left_out=f"{statistics['rows_read'] - statistics['rows']:,}",
        trading_days=len(days),
        odd_count=len(odd_days),
        chart=b64encode(chart).decode(),
        odd_days="".join(map(odd_day, odd_days)) or "<p>No day stands out.</p>",
        products=ranking(statistics["products"], total),
        countries=ranking(statistics["countries"], total),
    )


def odd_day(day: dict) -> str:
    return (
        f"<h3>{day['day']:%A %d %B %Y} "
        f"<small>revenue {day['revenue']:,.2f}, score {day['score']:+.1f}</small></h3>"
        f'<div class="pair">{ranking(day["invoices"], day["revenue"])}'
        f"{ranking(day['products'], day['revenue'])}</div>"
    )


def ranking(totals: pl.DataFrame, whole: float) -> str:
    rows = "".join(
        f"<tr><td>{escape(name)}<td>{revenue:,.2f}<td>{revenue / (whole or 1):.1%}"
        for name, revenue in totals.iter_rows()
    )
    heading = f"<tr><th>{totals.columns[0].title()}<th>Revenue<th>Share"
    return f"<table>{heading}{rows}</table>" if rows else ""


def mail_message(summary: dict, page: str, sender: str, to: str, key: str) -> bytes:
    figures = {
        "revenue": f"{summary['revenue']:,.2f}",
        "rows": f"{summary['rows']:,}",
        "trading_days": summary["trading_days"],
        "odd_days": ", ".join(summary["anomalies"]) or "none",
    }
    message = EmailMessage(policy.SMTP)
    message["From"], message["To"] = sender, to
    message["Subject"] = f"Sales report: revenue {figures['revenue']}"
    message["Date"] = utils.formatdate(localtime=True)
    digest = sha256(f"{key}\0{page}".encode()).hexdigest()
    message["Message-ID"] = f"<{digest[:32]}@sales-report.invalid>"
    message.set_content(template("mail.txt").substitute(figures))
    message.add_attachment(page, subtype="html", filename="report.html", cte="base64")
    return message.as_bytes()


def template(name: str) -> Template:
    return Template(Path(__file__).with_name(name).read_text(encoding="utf-8"))
