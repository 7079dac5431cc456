"""results.json in; Markdown, one self-contained HTML page and plots out. It decides nothing."""

from typing import Any

Json = dict[str, Any]  # a record of format 1, a ledger, or the measured error rates
