"""What the tasks of sales_report.py call. Nothing here knows about Towpath."""
