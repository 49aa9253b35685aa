#!/usr/bin/env python3
"""Opens reports in headless Chromium, and checks that each is whole and self-contained."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from html.parser import HTMLParser
from pathlib import Path

BROWSERS = ["chromium", "chromium-browser", "google-chrome"]
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
    "--window-size=1280,2400",
    # A page that does refer to the network must not reach it.
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
TIMEOUT_SECONDS = 120

URL_ATTRIBUTES = {"action", "background", "data", "href", "poster", "src", "srcset", "xlink:href"}
OUTSIDE_CSS = re.compile(r"""@import|url\((?!\s*["']?(?:#|data:))""", re.IGNORECASE)


class Page(HTMLParser):
    """What a page's DOM holds."""

    def __init__(self, dom: str) -> None:
        super().__init__()
        self.faults: list[str] = []
        self.ids: set[str] = set()
        self.link_targets: set[str] = set()
        self.matrix_cells = 0
        self.plotted_lines = 0
        self.in_matrix = False
        self.in_style = False
        self.feed(dom)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        values = {name: value or "" for name, value in attrs}
        if tag == "script":
            self.faults.append("it holds a script element")
        elif tag == "style":
            self.in_style = True
        elif tag == "table":
            self.in_matrix = values.get("class") == "matrix"
        elif tag == "td" and self.in_matrix:
            self.matrix_cells += 1
        elif tag == "polyline":
            self.plotted_lines += 1
        elif tag == "meta" and values.get("http-equiv", "").lower() == "refresh":
            self.faults.append("it redirects")
        for name, value in values.items():
            self.check_attribute(tag, name, value)

    def check_attribute(self, tag: str, name: str, value: str) -> None:
        if name == "id":
            self.ids.add(value)
        elif name.startswith("on"):
            self.faults.append(f"<{tag}> holds a script in {name}")
        elif name in URL_ATTRIBUTES and value.startswith("#"):
            self.link_targets.add(value[1:])
        elif name in URL_ATTRIBUTES and not value.startswith("data:"):
            self.faults.append(f"<{tag}> refers to {value!r}, outside the file")
        elif name == "style":
            self.check_css(value)

    def check_css(self, css: str) -> None:
        if OUTSIDE_CSS.search(css):
            self.faults.append("a style refers to something outside the file")

    def handle_endtag(self, tag: str) -> None:
        if tag == "style":
            self.in_style = False

    def handle_data(self, data: str) -> None:
        if self.in_style:
            self.check_css(data)

    def problems(self) -> list[str]:
        found = list(self.faults)
        if not self.matrix_cells:
            found.append("it has no verdict matrix")
        if not self.plotted_lines:
            found.append("it has no plots")
        found += [f"a link to #{it} leads nowhere" for it in sorted(self.link_targets - self.ids)]
        return found


def browse(browser: str, report: Path, action: str) -> str:
    """Opens the report with a fresh profile, and returns what the browser printed."""
    # Chromium does not start as root with its sandbox on.
    sandbox = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = [*FLAGS, *sandbox, f"--user-data-dir={profile}", action]
        return subprocess.run(
            [browser, *flags, report.resolve().as_uri()],
            capture_output=True,
            check=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        ).stdout


def check(browser: str, report: Path, screenshot: Path | None) -> list[str]:
    if not report.is_file():
        return ["there is no such file"]
    try:
        if screenshot:
            browse(browser, report, f"--screenshot={screenshot.resolve()}")
        return Page(browse(browser, report, "--dump-dom")).problems()
    except subprocess.TimeoutExpired:
        return [f"the browser took more than {TIMEOUT_SECONDS} s"]
    except subprocess.CalledProcessError as error:
        return [f"the browser exited with {error.returncode}: {error.stderr[-500:]}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, metavar="REPORT.html")
    parser.add_argument("--screenshots", type=Path, metavar="DIR", help="save a picture of each")
    args = parser.parse_args()

    browser = next(filter(None, map(shutil.which, BROWSERS)), None)
    if browser is None:
        parser.error(f"found none of {', '.join(BROWSERS)} on PATH")
    if args.screenshots:
        args.screenshots.mkdir(parents=True, exist_ok=True)

    failed = False
    for number, report in enumerate(args.reports, start=1):
        # Reports all have one name, so their folders tell the pictures apart.
        picture = f"{number}-{report.resolve().parent.name}.png"
        problems = check(browser, report, args.screenshots / picture if args.screenshots else None)
        for line in problems or ["ok"]:
            print(f"{report}: {line}")
        failed = failed or bool(problems)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
