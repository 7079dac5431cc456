"""Write the report of one run, or a comparison of several, as Markdown and HTML with plots."""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from qwen_lesion.report import Refusal, comparison, files, study
from qwen_lesion.report.document import visible
from qwen_lesion.report.result import Result

COVERAGE = Path(__file__).with_name("coverage.json")  # written by tools/calibrate.py


def report(folder: Path, out: Path | None) -> Path:
    path = files.find_results(folder)
    run = path.resolve().parents[1] if path.resolve().parent.name == "report" else folder
    result, ledger = Result(files.read(path)), files.read_optional(run / "ledger.json")
    with files.blaming(path, *([run / "ledger.json"] if ledger else [])):
        figures = None
        if find_spec("matplotlib"):
            from qwen_lesion.report import plots

            figures = plots.of_study(result)
        document = study.build(result, ledger, files.read_optional(COVERAGE), figures)
        return files.publish(document, out or path.parent, "report", study.PLOTS)


def compare(folders: Sequence[Path], out: Path | None) -> Path:
    paths = [files.find_results(folder) for folder in folders]
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [f"{name} ({k})" for k, name in enumerate(names, 1)]
    runs = {name: Result(files.read(path)) for name, path in zip(names, paths, strict=True)}
    with files.blaming(*paths):
        figures = None
        if find_spec("matplotlib"):
            from qwen_lesion.report import plots

            figures = plots.of_runs(runs)
        document = comparison.build(runs, figures)
        return files.publish(
            document, out or Path("runs/comparison"), "comparison", comparison.PLOTS
        )


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message} (see --help)")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m report", description=__doc__)
    add = parser.add_argument
    add("folders", metavar="DIR", nargs="+", type=Path, help="a run folder, or a verifier's --out")
    add("--out", metavar="DIR", type=Path, help="(beside results.json, or runs/comparison)")
    try:
        args = parser.parse_args(argv)
        one = len(args.folders) == 1
        written = report(args.folders[0], args.out) if one else compare(args.folders, args.out)
    except (Refusal, OSError) as error:
        print(f"error: {visible(str(error))}", file=sys.stderr)
        return 2
    print(visible(f"{written} and {written.stem}.html"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
