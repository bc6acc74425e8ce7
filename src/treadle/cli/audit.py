"""`treadle audit`: prints what may be wrong with a dataset. Remarks and progress go to stderr."""

import argparse
import csv
import io
import json
import logging
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from rich.cells import cell_len

from treadle.errors import escape_csv_formula, printable
from treadle.vision.audit.findings import TITLES, Finding, Pool, by_problem
from treadle.vision.run_files.directory import output_file

_CSV_COLUMNS = (
    *("path", "problem", "label", "suggestion", "action", "score", "set"),
    *("other", "other_label", "other_set", "detail"),
)
_ROWS_SHOWN = 50
_MAX_COLUMN_WIDTH = 80
_SECONDS_BETWEEN_LINES = 15


class _Remarks(logging.Handler):
    """Prints treadle's log, and a line of progress now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._last_line = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage())

    def progress(self, name: str, done: int, total: int) -> None:
        if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self.say(f"{name}  {done:,}/{total:,} images")

    def say(self, text: str) -> None:
        self._last_line = time.monotonic()
        print("treadle:", printable(text), file=sys.stderr)


def run(arguments: argparse.Namespace) -> int:
    from treadle.vision.audit import auditing, page

    report = output_file(arguments.report, ".html", Path()) if arguments.report else None
    pool, remarks, logger = auditing.read(arguments.options), _Remarks(), logging.getLogger("treadle")
    for line in (f"auditing {len(pool.images):,} images of {pool.data.description}", *pool.data.notes):
        remarks.say(line)
    logger.addHandler(remarks)
    try:
        findings = auditing.audit(pool, arguments.options, remarks.progress)
    finally:
        logger.removeHandler(remarks)
    if report:
        page.write(report, pool, findings)
        remarks.say(f"the pictures are in {report}")
    {"table": _print_table, "csv": _print_csv, "jsonl": _print_jsonl}[arguments.format](pool, findings)
    if arguments.format == "csv":
        count = sum(finding.action == "auto" for finding in findings)
        remarks.say(f"unedited, this makes `treadle train --corrections FILE` train on the {count:,} rows marked auto")
        remarks.say("under action, write relabel to accept a row's suggestion, keep to reject it, or drop")
    return 0


def _print_table(pool: Pool, findings: Sequence[Finding]) -> None:
    for problem, found in by_problem(findings).items():
        print(f"{TITLES[problem]}: {len(found):,}")
        if records := [pool.record(finding) for finding in found[:_ROWS_SHOWN]]:
            last = ["suggestion"] if problem == "label" else ["detail"]
            keys = ["score", "path", "label", *["other", "other_label"] * ("other" in records[0]), *last]
            rows = [[f"{x[key]:.2f}" if key == "score" else x[key] for key in keys] for x in records]
            _print_aligned([[key.replace("_", " ") for key in keys], *rows])
            print(f"  ... and {len(found) - len(records):,} more\n" * (len(found) > len(records)))
    if findings:
        print("\n--report FILE shows the pictures. --format csv lists everything, for `treadle train --corrections`.")


def _print_aligned(rows: Sequence[Sequence[str]]) -> None:
    rows = [[*map(printable, row)] for row in rows]
    widths = [min(max(map(cell_len, column)), _MAX_COLUMN_WIDTH) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        print("  " + "  ".join(cells).rstrip())


def _print_csv(pool: Pool, findings: Sequence[Finding]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # `--corrections` reads UTF-8, whatever the terminal's encoding.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    writer = csv.DictWriter(sys.stdout, _CSV_COLUMNS, lineterminator="\n")
    writer.writeheader()
    for record in map(pool.record, findings):
        prefixes = dict.fromkeys(record, "'") | {"path": "./", "other": "./"}
        writer.writerow({key: escape_csv_formula(printable(str(x)), prefixes[key]) for key, x in record.items()})


def _print_jsonl(pool: Pool, findings: Sequence[Finding]) -> None:
    for finding in findings:
        print(json.dumps(pool.record(finding)))
