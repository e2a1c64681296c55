"""The command line. A suite is a module here with `run(small, only)`, which yields table rows."""

import argparse
import importlib
import json
import pkgutil
import sys
from pathlib import Path

from benchmarks.harness import markdown

SUITES = sorted(
    module.name.removeprefix("suite_")
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if module.name.startswith("suite_")
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time jaxem.")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--small", action="store_true", help="tiny inputs, to check that it runs")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(unknown)}")
    results = {}
    for name in options.suites or SUITES:
        suite = importlib.import_module(f"benchmarks.suite_{name}")
        results[name] = []
        for row in suite.run(options.small, options.only):
            print(row, file=sys.stderr, flush=True)
            results[name].append(row)
        print(f"\n## {name}\n\n{markdown(results[name])}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    # A row's "ok" is False when jaxem failed or disagreed with a peer. Speed never fails a run.
    return 0 if all(row.get("ok", True) for rows in results.values() for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
