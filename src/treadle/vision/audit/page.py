"""Shows findings as pictures: on the audit's own page, and in a section of a run's report."""

import base64
import io
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from treadle import files
from treadle.errors import printable
from treadle.vision.audit.findings import TITLES, Finding, Pool, by_problem
from treadle.vision.data.loading import decode

_THUMBNAIL = 200


class Limits(NamedTuple):
    """The most findings to show of each kind. They keep the page to a few megabytes."""

    labels: int = 150
    others: int = 40


def write(path: Path, pool: Pool, findings: Sequence[Finding]) -> None:
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(f"treadle.vision.{x}", ".") for x in ("audit", "reporting")])
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.get_template("page.html")
    files.write_text(path, template.render(data=pool.data, audit=content(pool, findings, Limits())))


def content(pool: Pool, findings: Sequence[Finding], limits: Limits) -> dict[str, Any]:
    """Return the variable `audit` of reporting/findings.html."""

    @cache
    def source(row: int) -> str | None:
        try:
            image, _ = decode.load(pool.images.take(row), _THUMBNAIL, pool.data.white_level, needed=_THUMBNAIL)
        except decode.UnreadableImage:
            return None
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        kind, encoded = "jpeg" if max(image.size) > 64 else "png", io.BytesIO()
        image.info.clear()  # A profile or a comment may be larger than the thumbnail.
        image.save(encoded, kind)
        return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"

    def card(finding: Finding) -> dict[str, Any]:
        shown = {key: printable(x) if isinstance(x, str) else x for key, x in pool.record(finding).items()}
        shown["source"] = None if finding.problem == "unreadable" else source(finding.row)
        return shown | ({} if finding.other is None else {"other_source": source(finding.other)})

    sections = []
    for problem, found in by_problem(findings).items():
        limit = limits.labels if problem == "label" else limits.others
        distinct = list(_each_pair_once(found))
        cards = list(map(card, islice(distinct, limit)))
        section = {"problem": problem, "title": TITLES[problem], "count": len(found), "cards": cards}
        sections.append(section | {"hidden": len(distinct) - len(cards)})
    return {"images": len(pool.images) + len(pool.data.skipped), "sections": sections}


def _each_pair_once(findings: Sequence[Finding]) -> Iterator[Finding]:
    seen = set[tuple[int | None, int | None]]()
    for finding in findings:
        if (finding.other, finding.row) not in seen:
            seen.add((finding.row, finding.other))
            yield finding
