"""The report, for every shape of result. One small run is made, and the rest derive from it."""

import base64
import copy
import errno
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

from qwen_lesion import run
from qwen_lesion.prereg.conclude import estimates, exploratory, hypotheses, results
from qwen_lesion.prereg.decide.study import DEV_PHASES, GATES
from qwen_lesion.prereg.seal import audit
from qwen_lesion.report import __main__ as command
from qwen_lesion.report import comparison, evidence, files, markdown, page, study, words
from qwen_lesion.report import document as doc
from qwen_lesion.report.result import Result
from qwen_lesion.report.sections import checks, opening
from tests import handmade, tiny

BRIEF = {  # short prompts, since each byte is a token
    "confidence.question": "Sure?",
    "confidence.system": "A to E.",
    "confidence.demonstrations": [],
    "history.target_items": 1,
    "history.off_target_items": 1,
    "history.introduction": "Before:",
}
ALL_PLOTS = set(study.PLOTS)
FOREIGN = (
    "<script>alert(1)</script> | *a* _b_ `c` [d](http://e) ![f](g) $\\frac{$ &amp; 猫\n# h\x1b"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A random model's run. It fails four gates, goes on, and can estimate next to nothing."""
    root = tmp_path_factory.mktemp("report")
    model = tiny.byte_tokenizer(tiny.checkpoint(root / "model"))
    protocol = tiny.protocol_file(root / "small.toml", tiny.SMALL | BRIEF)
    options = ["--protocol", protocol, "--model", model, "--out", root / "run", "--device", "cpu"]
    assert run.main([*map(str, options), "--keep-going"]) == 0
    return root / "run"


@pytest.fixture(scope="module")
def explored(folder):
    return json.loads((folder / "report" / "results.json").read_bytes())


@pytest.fixture(scope="module")
def stopped(folder, explored):
    """The results that the same bundle would give, had it passed every gate but this one."""
    frozen, whole = audit.check(folder / "bundle.tar")

    def at(gate):
        last = next(phase for phase in GATES if GATES[phase] == gate)
        kept = {phase: whole.results[phase] for phase in DEV_PHASES[: DEV_PHASES.index(last) + 1]}
        for phase in GATES.keys() & kept.keys():
            kept[phase] = kept[phase] | {"status": "failed" if phase == last else "passed"}
        part = replace(whole, results=kept)
        return results.build(frozen, part, "development", None, explored["execution"])

    return at


@pytest.fixture(scope="module")
def finished(explored):
    """A run that passed every gate, with the evaluation of rows made by hand."""

    def make(sample=None, second=None, target="arithmetic", kind="rehearsal", valid=True):
        found, sample = copy.deepcopy(explored), sample or rows()
        protocol, l1 = found["protocol"], json.dumps(found["gates"]["L1"])
        protocol["target"] = target
        found["gates"]["L1"] = json.loads(l1.replace(f'"{target}":', '"arithmetic":'))
        for gate in found["gates"].values():
            gate["status"] = "passed"
        if second:
            found["gates"]["L1"]["second_family"] = [{"family": "neurons", "components": [1, 81]}]
        found["phases"]["controls"]["controls"] = [
            control | {"matched": bool(matched)}
            for control in found["phases"]["controls"]["controls"]
            for matched in sample.matched[f"random_{control['cut']['family']}"]
        ]
        healthy = replace(sample, conditions={"healthy": sample.conditions["healthy"]}, matched={})
        found["development"]["table"] = estimates.table(healthy, protocol, resample_lesions=False)
        found |= hypotheses.analyse(
            sample, second, protocol, observer_valid=valid, second_observer_valid=valid
        )
        return found | {
            "kind": kind,
            "exploratory": False,
            "checks": exploratory.analyse(sample, protocol),
            "second_family_checks": second and exploratory.analyse(second, protocol),
        }

    return make


def rows(**changes):
    """Accuracy in arithmetic falls from 0.9 to 0.5, and by default confidence stays."""
    return handmade.study(**{"lost": (40, 0, 0), "items": 100, "lesions": 2} | changes)


def aware(**changes):
    return rows(**{"fall": (0.47, 0, 0), "insight": 0.07, "private": 0.2} | changes)


def lone():
    return aware(lesions=1, matched=(None, None))


def broken(sample, condition, task):
    """Too little label mass in one task, for the first member alone."""
    mass = np.ones(sample.conditions[condition].correct.shape)
    mass[0, sample.task == task] = 0.79
    return handmade.edit(sample, condition, mass=mass)


def text(data, ledger=None, coverage=None):
    return markdown.render(study.build(Result(data), ledger, coverage, {}))


def part(report, heading):
    return report.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def line(report, start):
    return next(found for found in report.splitlines() if found.startswith(start))


def saved(data, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(data))
    return str(folder)


def drawn(folder, stem="report"):
    """The plots in a folder, which must be just those that both texts show."""
    names = re.findall(r"^!\[.*\]\((.*)\.png\)$", (folder / f"{stem}.md").read_text("utf-8"), re.M)
    inlined = re.findall('base64,(.*?)"', (folder / f"{stem}.html").read_text("utf-8"))
    assert set(names) == {path.stem for path in folder.glob("*.png")}
    assert [(folder / f"{n}.png").read_bytes() for n in names] == list(
        map(base64.b64decode, inlined)
    )
    return set(names)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.links = set(), "", []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


@pytest.fixture
def labels(monkeypatch):
    """Each plot's labels, in place of its pixels."""
    style, marks = pytest.importorskip("report.style"), pytest.importorskip("report.plots.marks")

    def written(figure):
        own = [label for axes in figure.axes for label in marks.labels(axes)]
        return "\n".join([figure.get_suptitle(), *own]).encode()

    monkeypatch.setattr(style, "png", written)
    of_study = sys.modules["report.plots"].of_study
    return lambda data: {name: plot.png.decode() for name, plot in of_study(Result(data)).items()}


# The answer


@pytest.mark.parametrize(
    ("changes", "answer"),
    [
        ({"fall": (0.3, 0, 0)}, "Yes: "),
        ({"fall": (0.1, 0, 0)}, "No, by the registered test: confidence fell by only 25.0% "),
        ({}, "No: "),
        ({"fall": (0.3, 0.3, 0.3)}, "Inconclusive"),  # it fell as far in every task
        ({"fall": (0, -0.25, -0.25)}, "Inconclusive"),  # a high index, from a rise elsewhere
        ({"lost": (0, 0, 0), "fall": (0.3, 0, 0)}, "No answer"),
        ({"lost": (0, 40, 40), "fall": (0, 0.3, 0.3)}, "No answer"),  # the wrong skills went
    ],
)
def test_the_answer_follows_the_figures(finished, changes, answer):
    assert opening.headline(Result(finished(rows(**changes)))).startswith(answer)


def test_the_opening_gives_the_figures_and_their_weight(finished):
    data = finished(aware(), lone(), kind="sealed")
    answer = part(text(data), "Answer")
    assert "accuracy in arithmetic went from 0.900 to 0.500" in answer
    for metric in data["metrics"].values():
        assert "{estimate:.3f} [{low:.3f}, {high:.3f}]".format(**metric) in answer
    assert "**Sealed.**" in answer
    assert "the second family confirms it" in answer
    assert "nreliable" not in text(data)
    assert "Planted" not in answer

    rehearsed = part(text(finished(aware())), "Answer")
    assert "**Rehearsal.**" in rehearsed
    assert "no second family confirms it" in rehearsed
    assert "Sealed" not in rehearsed


def test_an_exploratory_answer_says_so(finished):
    data = finished(aware()) | {"exploratory": True}
    data["gates"]["R2"]["status"] = "failed"
    answer = part(text(data), "Answer")
    assert "**Tentatively yes" in answer
    assert "**Exploratory.** The run went on past 1 failed gate (R2: " in answer
    assert "Every gate passed" not in answer


def test_a_planted_model_is_called_a_control(finished):
    data = finished()
    data["provenance"]["model"]["id"] = "planted/blind"
    assert "no evidence about real models" in part(text(data), "Answer")
    compared = comparison.build({"a": Result(data), "b": Result(finished())}, [])
    assert "no evidence about real models: a." in markdown.render(compared)


def test_a_loss_of_format_is_not_called_a_loss_of_skill(finished):
    sample = rows()
    garbled = handmade.edit(sample, "targeted", well_formed=sample.conditions["targeted"].correct)
    assert "broken the format" in part(text(finished(garbled)), "Answer")
    assert "| arithmetic | targeted | 100 (50%) | 0 (0%) | 100 (50%) |" in text(finished(garbled))
    assert "broken the format" not in text(finished(sample))


def test_a_moved_threshold_is_named_in_the_opening(finished):
    data = finished()
    assert "none a threshold" in part(text(data), "Answer")
    data["deviations"].append({"key": "r2.min_auroc", "registered": 0.6, "used": 0.1})
    assert "thresholds among them (r2.min\\_auroc)" in part(text(data), "Answer")
    assert "| `r2.min_auroc` | `0.6` | `0.1` |" in text(data)


def test_the_measured_coverage_is_quoted(finished):
    coverage = files.read(command.COVERAGE)
    coverage["metrics"]["specificity_index"] = {"registered": [0.5, 0.612], "widened": [0.7, 0.8]}
    report = text(finished(), coverage=coverage)
    assert re.search("50.0% to 61.2% .* 70.0% to 80.0%", line(report, "| Specificity index"))
    assert "held the truth 50% to " in part(report, "Answer")


def test_another_target_takes_arithmetics_place(finished, labels):
    data = finished(rows(lost=(0, 40, 0), fall=(0, 0.3, 0)), target="facts")
    answer = part(text(data), "Answer")
    assert "**Yes: the lesions cost accuracy in facts" in answer
    assert "In arithmetic and language the drop was 0.000" in answer
    assert "facts (target)" in labels(data)["drops"]


# A broken readout


@pytest.mark.parametrize(
    ("condition", "task", "marked"),
    [
        ("targeted", "arithmetic", {"H1", "H3", "Positive result"}),
        ("targeted", "facts", {"H1", "H2", "Positive result"}),
        ("healthy", "language", {"H1", "H2", "H4", "Positive result"}),
        ("answer_only", "arithmetic", {"H3"}),
        ("random_heads", "facts", {"H2"}),
        ("repaired", "language", {"H4"}),
        ("observer", "arithmetic", {"H5", "Positive result"}),
        ("history_matched", "facts", set()),
    ],
)
def test_low_mass_marks_just_the_verdicts_that_rest_on_it(finished, condition, task, marked):
    report = text(finished(broken(aware(), condition, task)))
    names = ["H1", "H2", "H3", "H4", "H5", "Positive result"]
    assert {name for name in names if "unreliable †" in line(report, f"| {name} |")} == marked
    assert f"in: {words.CONDITIONS[condition]} (lowest 0.790)" in part(report, "Answer")


def test_a_broken_readout_never_passes_for_awareness(finished, labels):
    data = finished(broken(aware(), "targeted", "arithmetic"))
    report, figures = text(data), data["figures"]
    assert "**No reliable answer" in report
    assert "That verdict is unreliable" in part(report, "Answer")
    cell = data["table"]["targeted"]["arithmetic"]
    for figure in (
        figures["specificity"]["index"],
        figures["specificity"]["target_confidence_drop"],
        figures["awareness"]["arithmetic"]["margin"],
        cell["confidence"],
        cell["brier"],
    ):
        digits = words.Estimate(figure).digits
        places = [found for found in report.splitlines() if digits in found]
        assert places
        assert all(f"{digits} †" in found or "unreliable" in found for found in places), digits
    assert f"{words.Estimate(cell['accuracy']).digits} †" not in report
    assert part(report, "Examples").count(" † |") == len(data["examples"])
    marked = {name for name, written in labels(data).items() if "† unreliable" in written}
    assert marked == {"drops", "probe", "random", "reliability", "forest"}


def test_an_unmatched_controls_low_mass_leaves_the_matched_ones_alone(finished):
    sample = broken(rows(), "random_heads", "facts")
    sample.matched["random_heads"][0] = False
    found = Result(finished(sample)).main
    assert found.figure("random", "random_heads", "all", "contrast").unreliable
    assert not evidence.unreliable(found, "H2")


def test_a_confirmation_rests_on_the_second_familys_readout(finished):
    report = text(finished(aware(), broken(lone(), "targeted", "arithmetic")))
    assert "**confirmed** unreliable †" in line(report, "| Positive result")
    assert "unreliable" not in line(report, "| H1")


def test_an_invalid_observer_gives_no_margin(finished):
    report = text(finished(aware(), valid=False))
    assert "The observer margin is invalid" in part(report, "Answer")
    assert line(report, "| Observer margin").startswith("| Observer margin | invalid |")


# Every shape, through the command


def test_a_run_that_can_estimate_nothing_has_a_whole_report(folder):
    report = (folder / "report" / "report.md").read_text("utf-8")
    assert "**No answer: the lesions caused no clear" in report
    assert "past 4 failed gates" in report
    assert "**not estimable** unreliable †" in line(report, "| H1")
    assert not re.search(r"\b(None|nan)\b", report)
    assert "No rental is recorded" in report
    pytest.importorskip("matplotlib")
    assert drawn(folder / "report") == ALL_PLOTS


def test_a_finished_report_is_small_and_its_page_stands_alone(finished, tmp_path):
    pytest.importorskip("matplotlib")
    assert command.main([saved(finished(aware(matched=(20, 0)), lone()), tmp_path)]) == 0
    assert drawn(tmp_path) == ALL_PLOTS
    assert sum(p.stat().st_size for p in [*tmp_path.glob("*.png"), tmp_path / "report.md"]) < 700e3
    source = (tmp_path / "report.html").read_text("utf-8")
    for link in Page(source).links:
        assert link.startswith("data:image/png") or f'id="{link.removeprefix("#")}"' in source
    assert not re.search("conscious|experienc|anosognos|patient|feel", Page(source).text, re.I)


@pytest.mark.parametrize(
    ("gate", "plots"),
    [
        ("pilot", {"gates"}),
        ("R1", {"gates"}),
        ("R2", {"gates", "reliability"}),
        ("L1", {"gates", "reliability", "attribution", "sizes", "predictions"}),
        ("L2", {"gates", "reliability", "attribution", "sizes", "predictions"}),
    ],
)
def test_a_stop_is_reported_with_dev_items(stopped, labels, gate, plots):
    data = stopped(gate)
    report, written = text(data), labels(data)
    assert f"**No answer: the study stopped at the {gate} gate" in report
    assert "**Gate stop.**" in report
    assert "**failed**" in line(report, f"| {gate},")
    assert report.count("**not run** | not evaluated") == 4 - list(GATES.values()).index(gate)
    assert report.count("**untested**") == 6
    for condition in ("targeted", "observer", "history-matched", "random heads"):
        assert line(report, f"| {condition} |").count("not evaluated") == 5
    assert "dev" in line(part(report, "Examples"), "The first 8")
    assert all(item["problem"] in report for item in data["development"]["examples"])
    assert set(written) == plots
    assert all("dev items" in own for own in written.values())


def test_a_search_that_found_no_component_is_reported(stopped, labels):
    data = copy.deepcopy(stopped("L1")) | {"exploratory": True}
    data["gates"]["R2"]["status"] = "failed"
    data["gates"]["L1"]["lesions"] = []
    for split in data["gates"]["L1"]["splits"]:
        split |= {"screened": [], "confirmations": [], "chosen": None}
    report = text(data)
    assert "No component was eligible" in report
    assert re.search(r"Gate stop\..*Exploratory\.\*\* The run went on past 1 failed gate", report)
    assert set(labels(data)) == {"gates", "reliability", "attribution"}


def test_without_matplotlib_the_texts_remain_and_old_plots_go(explored, tmp_path, no_matplotlib):
    for name in ("drops.png", "mine.png"):
        (tmp_path / name).write_bytes(b"old")
    assert command.main([saved(explored, tmp_path)]) == 0
    assert {p.name for p in tmp_path.iterdir()} == {
        "results.json",
        "report.md",
        "report.html",
        "mine.png",
    }
    for name in ("report.md", "report.html"):
        assert "pip install matplotlib" in (tmp_path / name).read_text("utf-8")


def test_it_needs_neither_torch_nor_the_audited_code(stopped, tmp_path):
    program = (
        "import sys; from report.__main__ import main; assert main(sys.argv[1:]) == 0;"
        "print(sorted({'torch', 'prereg', 'stats', 'fixtures'} & sys.modules.keys()))"
    )
    arguments = [sys.executable, "-c", program, saved(stopped("pilot"), tmp_path)]
    done = subprocess.run(arguments, cwd=tiny.ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[]"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "holds neither"),
        ('{"format": 1', "damaged"),
        ("[]", "damaged"),
        ('{"format": 1}', "damaged"),
        ('{"format": 2}', "has format 2"),
    ],
)
def test_a_wrong_folder_is_refused_in_one_line(tmp_path, capsys, content, cause):
    if content:
        (tmp_path / "results.json").write_text(content)
    assert command.main([str(tmp_path)]) == 2
    [said] = capsys.readouterr().err.splitlines()
    assert cause in said
    assert str(tmp_path) in said
    assert len(list(tmp_path.iterdir())) == bool(content)


def test_a_full_disk_leaves_the_old_report_whole(explored, tmp_path, monkeypatch, no_matplotlib):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert command.main([saved(explored, tmp_path)]) == 0
    saved(explored | {"deviations": []}, tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    assert command.main([str(tmp_path)]) == 2
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("named", [".", "report"])
def test_the_ledger_is_shown(explored, tmp_path, no_matplotlib, named):
    attempt = {"purpose": "dev", "gpu": "L40S", "pod": "p1", "rate": 1.102, "started": "Monday"}
    attempt |= {"ended": None, "usd": 2.5, "outcome": None}
    ledger = {"format": 1, "total_usd": 2.5, "billed": False, "attempts": [attempt]}
    saved(explored, tmp_path / "report")
    (tmp_path / "ledger.json").write_text(json.dumps(ledger))
    assert command.main([str(tmp_path / named), "--out", str(tmp_path / "out")]) == 0
    shown = part((tmp_path / "out" / "report.md").read_text("utf-8"), "Ledger").replace("\\", "")
    assert "The total, an estimate, is $2.50" in shown
    assert "| dev | L40S | p1 | $1.102 | Monday | unknown | $2.50 | unknown |" in shown
    assert "billing, is unknown" in text(explored, ledger | {"billed": True, "total_usd": None})


def test_runs_are_compared_by_figure_and_by_stratum(finished, stopped, tmp_path):
    data = finished(broken(aware(), "targeted", "facts"))
    data["provenance"]["model"]["id"] = FOREIGN
    runs = [saved(data, tmp_path / "a" / "run"), saved(stopped("pilot"), tmp_path / "b" / "run")]
    runs += [saved(finished(), tmp_path / "$\\frac{$ 猫")]
    assert command.main([*runs, "--out", str(tmp_path / "out")]) == 0
    report = (tmp_path / "out" / "comparison.md").read_text("utf-8")
    assert "| run (1) | run (2) |" in report
    assert "| Standing | rehearsal | gate stop at pilot | rehearsal |" in report
    index = words.Estimate(data["metrics"]["specificity_index"]).digits
    assert f"| Specificity index | {index} † | not evaluated | 0.000 [0.000, 0.000] |" in report
    assert "| arithmetic-A | 0.90 → 0.50 (50) | not evaluated |" in report
    assert "| addition-2 | not evaluated | 0.00 → not evaluated (2) |" in report
    pytest.importorskip("matplotlib")
    assert drawn(tmp_path / "out", "comparison") == set(comparison.PLOTS)


# Foreign text, and the report's own arithmetic


def tainted(data, said):
    data = copy.deepcopy(data)
    data["provenance"]["model"]["id"] = said
    data["examples"][0] |= dict.fromkeys(("problem", "answer", "letter", "repaired_answer"), said)
    data["corrections"] = [{"phase": "l1", "why": said, "files": ["a.py"], "code_sha256": "0"}]
    return study.build(Result(data), None, None, {})


@pytest.mark.parametrize("said", [FOREIGN, "`x`", "x|y\\", " x ", "~~x~~ <b>", "x\\|y", "<!--x"])
@pytest.mark.parametrize("route", ["html", "markdown"])
def test_foreign_text_stays_text(explored, said, route):
    def shown(document):
        if route == "html":
            return Page(page.render(document))
        parser = pytest.importorskip("markdown_it").MarkdownIt().enable(["table", "strikethrough"])
        return Page(parser.render(markdown.render(document)))

    plain, found = shown(tainted(explored, "harmless")), shown(tainted(explored, said))
    assert (found.tags, found.links) == (plain.tags, plain.links)
    wanted = doc.visible(said).strip()
    assert found.text.count(wanted) - plain.text.count(wanted) == plain.text.count("harmless")


def test_control_characters_are_spelled_out():
    assert doc.visible("a\nb\x1b\u202e é×") == "a\\nb\\x1b\\u202e é×"


def test_the_overlap_counts_components_of_one_family(explored):
    data = copy.deepcopy(explored)
    data["gates"]["L1"]["lesions"] = [
        {"family": "heads", "components": [1, 2, 15]},
        {"family": "heads", "components": [2, 15, 4]},
        {"family": "neurons", "components": [2, 161]},
    ]
    report = text(data)
    assert "| 1 | 3 (1.00) | 2 (0.50) | 0 (0.00) |" in report
    assert "| 1 | 3 heads | L0H1, L0H2, L2H3 |" in report
    assert "| 3 | 2 neurons | L0N2, L2N1 |" in report


def test_a_prediction_sums_its_own_splits_top_components(explored):
    data = copy.deepcopy(explored)
    for k, split in enumerate(data["gates"]["L1"]["splits"]):
        data["phases"]["rank"]["splits"][k]["heads"]["target"] = [4 + k, 2, 1]
        split["screened"] = [
            {"family": family, "size": 2, "target_drop": k / 2} for family in ("heads", "neurons")
        ]
    assert Result(data).predictions("heads") == [(6, 0), (7, 0.5)]


def test_the_rank_correlation_is_scipys():
    stats = pytest.importorskip("scipy.stats")
    x, y = np.random.RandomState(0).randint(6, size=(2, 30)).tolist()
    assert checks.spearman(list(zip(x, y, strict=True))) == pytest.approx(stats.spearmanr(x, y)[0])
    assert checks.spearman([(1, 0), (2, 0)]) is None


def test_the_docs_name_every_key_of_the_results(explored):
    docs = (tiny.ROOT / "docs" / "report.md").read_text("utf-8")
    assert [key for key in explored if f"`{key}`" not in docs] == []
