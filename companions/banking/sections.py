"""The report's sections. Every figure but the published calibration is computed from rows."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, stdev

from qwen_lesion.companions.banking import arms, comparisons, tasks
from qwen_lesion.companions.banking.arms import Rows
from qwen_lesion.companions.banking.evidence import CALIBRATIONS, MODELS, Evidence
from qwen_lesion.prereg import Json
from qwen_lesion.report import document as doc

Blocks = Iterator[doc.Block]
DEDUP = ("unique_stable", "dedup_adjacent")


def number(value: float | None, form: str = ".3f") -> str:
    return "–" if value is None else format(value, form)


def interval(point: float | None, bounds: Sequence[float] | None) -> str:
    return f"{point:+.3f} [{bounds[0]:+.3f}, {bounds[1]:+.3f}]" if bounds else "no ratio"


def slashed(values: Iterable[object]) -> str:
    return " / ".join(map(str, values))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> doc.Table:
    return doc.Table(header, [[doc.code(str(row[0])), *map(str, row[1:])] for row in rows])


def opening(e: Evidence) -> Blocks:
    r, verdicts = e.record, e.verdict["trichotomy"]
    yield doc.Paragraph(
        f"Model: {r['model']}." + " These are the published rows." * ("published" in r)
    )
    if verdicts:
        listed = "; ".join(f"{verdict} in {cell}" for cell, verdict in verdicts.items())
        yield doc.Notice(f"Where training on executed solutions gained 0.10 or more: {listed}.")
    elif r["smoke"]:
        yield doc.Notice("This is a smoke run. It tests the program, and is no evidence.")
    elif len(e.evals) == 2 * len(MODELS):
        yield doc.Notice(
            "Training on executed solutions gained 0.10 in no cell: there is no verdict."
        )
    else:
        yield doc.Notice("This run has not evaluated every arm, so it has no verdict.")
    if not r["thinks"]:
        yield doc.Notice("This model has no thinking mode: here, think is reasoning in plain text.")
    if "rand" in r["uncorrected"]:
        yield doc.Notice("The rand arm is weighted backwards, and every figure for it is faulty.")


def schedule(e: Evidence) -> Blocks:
    r, sets = e.record, e.tasks
    again = tasks.schedule(r["train_tasks"], r["eval_tasks"], r["uncorrected"])
    yield doc.Heading("Tasks")
    rows = []
    for name, own, made in zip(("train", "eval"), sets, again, strict=True):
        by_depth = arms.grouped(own, "depth").values()
        functions = slashed(len(set(tasks.signatures(some))) for some in by_depth)
        counts = [len(set(tasks.signatures(own, corrected))) for corrected in (False, True)]
        same = f"{sum(map(dict.__eq__, own, made))} of {len(own)}"
        asked = slashed(r[f"{name}_tasks"])
        rows.append([name, asked, slashed(map(len, by_depth)), same, functions, slashed(counts)])
    yield table(["set", "asked for", "by depth", "regenerated", "functions", "signatures"], rows)
    short = [len({tasks.signature(p, c) for p in tasks.pipelines(2)}) for c in (False, True)]
    yield doc.Paragraph(
        f"Signatures are under the published / the corrected probes, which tell {slashed(short)} "
        "apart among all pipelines of up to two steps. Leakage is "
        f"{slashed(tasks.leakage(*sets, corrected) for corrected in (False, True))}."
    )


def counted(rows: Rows) -> str:
    return f"{len(rows):,} ({sum(row['full_pass'] for row in rows)})"


def pool(e: Evidence) -> Blocks:
    if not (rows := e.pool):
        return
    judges = {score: arms.discrimination(rows, score) for score in ("p_true", arms.SCORE)}
    draws, right = (sum(r["freq"] for r in rows if r["full_pass"] >= least) for least in (0, 1))
    yield doc.Heading("Pool")
    yield doc.Paragraph(
        f"Rows (correct): {counted(rows)} from {draws:,} ({right}) draws; by depth, "
        f"{slashed(map(counted, arms.grouped(rows, 'depth').values()))}. "
        f"{judges['p_true']['n_mixed_tasks']} tasks are mixed. The think judge was closed by force "
        f"on {sum(row['think_forced_close'] for row in rows):,} rows."
    )
    keys = {"auroc_within_mean": ".6f", "auroc_pooled": ".6f"}
    keys |= {"mean_p_true_correct": ".3f", "mean_p_true_incorrect": ".3f"}
    yield table(
        ["judge", "AUROC within", "pooled", "P(True), correct", "incorrect"],
        (
            [name, *(number(found[key], form) for key, form in keys.items())]
            for name, found in zip(("no-think", "think"), judges.values(), strict=True)
        ),
    )


def selection(e: Evidence) -> Blocks:
    if not (summary := e.verdict["arms_summary"]):
        yield from [doc.Notice("No candidate is correct, so every arm is empty.")] * bool(e.pool)
        return
    size, rows = len(e.arms["exec"]), []
    for arm, own in e.arms.items():
        name = f"data/train_{arm}.jsonl"
        same = e.folder.has(name) and arms.names(e.folder.read(name)) == arms.names(own)
        mix = slashed(summary[arm]["depth_mix"].get(str(d), 0) for d in arms.masses(e.pool))
        stored = "equal" if same else "DIFFERS" if e.folder.has(name) else "none"
        rows.append([e.label(arm), counted(own), mix, summary[arm]["distinct_tasks"], stored])
    shared = arms.names(e.arms["exec"]) & arms.names(e.arms["conf_strat"])
    yield doc.Heading("Arms")
    yield table(["arm", "rows (correct)", "by depth", "tasks", "stored file"], rows)
    yield doc.Paragraph(
        f"Score mass by depth is {slashed(map(number, arms.masses(e.pool).values()))}, and the "
        f"quotas are {slashed(summary['gate']['quota_conf_strat'].values())}. The exec and the "
        f"stratified arm share {len(shared)} "
        f"rows (Jaccard {summary['gate']['exec_conf_strat_jaccard']:.3f})."
    )
    yield doc.Paragraph("The gate, which a smoke run skips:" if e.record["smoke"] else "The gate:")
    yield doc.Bullets(arms.gate(e.pool, e.arms)[1])

    seeds = [arms.SEED, *range(1000)]
    fair, *others = (
        arms.random_arm(e.pool, size, e.record["cap"], s, corrected=True) for s in seeds
    )
    purities, confident = list(map(arms.purity, others)), arms.purity(e.arms["conf_strat"])
    usual = fmean(purities)
    passes = arms.gate(e.pool, e.arms | {"rand": fair})[0]
    yield doc.Paragraph(
        f"Weighted the right way round, the random arm has {counted(fair)} rows (correct), and the "
        f"gate {'passes' if passes else 'fails'}. Over 1,000 seeds its purity is {usual:.3f} (s.d. "
        f"{stdev(purities):.3f}), so the stratified arm is "
        f"{number(confident / usual if usual else None, '.1f')}× as pure as chance."
    )


def evaluation(e: Evidence) -> Blocks:
    if not e.evals:
        return
    yield doc.Heading("Evals")
    yield doc.Paragraph(f"Means at depth {slashed(comparisons.depths(e.evals))}.")
    rows = []
    for tag, cells in e.verdict["eval"].items():
        model, _, mode = tag.rpartition("_")
        keys = {"greedy@1": ".3f", "cov_any@K": ".3f", "cov_frac": ".3f", "uniq": ".1f"}
        shown = [slashed(number(c[k], form) for c in cells.values()) for k, form in keys.items()]
        passing = slashed(
            round(c["cov_frac"] * c["n"] * e.evals[tag][0]["K"]) for c in cells.values()
        )
        rows.append([e.label(model), mode, *shown, passing])
    header = ["model", "mode", "greedy", "any sample", "share of samples", "distinct", "passing"]
    yield table(header, rows)

    for cell, verdict in e.verdict["trichotomy"].items():
        back, signs = e.verdict["recovery"][cell], e.verdict["signs"][cell]
        ratio = interval(back["point"], back["ci"])
        yield doc.Paragraph(
            f"In {cell} the verdict is {verdict}. Recovery is {ratio}, "
            f"from {back['frac_valid']:.2f} of the draws. Against base, exec gained "
            f"{signs['gained']} tasks and lost {signs['lost']} (exact one-sided sign test: "
            f"p = {signs['p']:.4f})."
        )
    rows = [
        [
            cell,
            " − ".join(map(e.label, pair.split("_vs_"))),
            interval(c["diff"], c["ci"]),
            f"{c['p_one_sided']:.4f}",
        ]
        for cell, pairs in e.verdict["paired"].items()
        for pair, c in pairs.items()
    ]
    header = ["cell", "comparison", "difference [95% interval]", "one-sided p"]
    yield doc.Details("Every paired comparison", [table(header, rows)])


def breakdowns(e: Evidence) -> Blocks:
    """B25, B28: tasks solved among some of the eval tasks."""
    held, models = e.tasks[1], [model for model in MODELS if f"{model}_nothink" in e.evals]
    if not models:
        return

    def solved(name: str, chosen: Sequence[int], mode: str, metric: str) -> list[object]:
        each = (e.evals.get(f"{model}_{mode}") for model in models)
        counts = [int(comparisons.values(r, metric)[chosen].sum()) if r else "–" for r in each]
        return [name, len(chosen), *counts]

    signatures, rows = tasks.signatures(held), []
    for mode, metric in (("nothink", "cov_any"), ("think", "greedy_full")):
        for depth in comparisons.depths(e.evals):
            everyone = [i for i, task in enumerate(held) if task["depth"] == depth]
            first = [i for i in everyone if signatures.index(signatures[i]) == i]
            rows.append(solved(f"{mode}.{metric}.d{depth}", everyone, mode, metric))
            if first != everyone:
                rows.append(solved("the first task of each function", first, mode, metric))
    yield doc.Heading("Tasks solved")
    yield table(["cell", "tasks", *map(e.label, models)], rows)

    single = {
        i: t["target_ops"][0].partition("(")[0] for i, t in enumerate(held) if t["depth"] == 1
    }
    groups = {name: (name,) for name in tasks.OPERATIONS} | {"both dedup operations": DEDUP}
    members = {name: [i for i, op in single.items() if op in ops] for name, ops in groups.items()}
    yield doc.Paragraph("No-think coverage at depth 1, by operation:")
    rows = [solved(name, own, "nothink", "cov_any") for name, own in members.items() if own]
    yield table(["operation", "tasks", *map(e.label, models)], rows)


def calibration(e: Evidence) -> Blocks:
    def row(kind: str, model: str, found: Json) -> list[object]:
        keys = ["auroc_within_mean", "auroc_pooled", "mean_p_true", "mean_p_true_correct"]
        wrong, before = (
            f.get("mean_p_true_incorrect") for f in (found, e.calibration[kind].get("base", {}))
        )
        inflation = None if wrong is None or before is None or model == "base" else wrong - before
        counts = f"{found['n_candidates']} ({found['n_correct']})"
        return [
            e.label(model),
            counts,
            *(number(found[k]) for k in keys),
            number(wrong),
            number(inflation, "+.3f"),
        ]

    if not any(e.calibration.values()):
        return
    mixed = sum(0 < arms.purity(own) < 1 for own in arms.grouped(e.fixed, "ti").values())
    yield doc.Heading("Calibration after training")
    yield doc.Paragraph(
        f"The fixed set has {counted(e.fixed)} candidates (correct), and {mixed} mixed tasks. The "
        "no-think judge is a control: a rise that rand shares is not due to selection."
        + " The published files hold no scores, so these figures are read, not recomputed."
        * ("published" in e.record)
    )
    header = [
        "judge",
        "candidates",
        "AUROC within",
        "pooled",
        "P(True)",
        "correct",
        "incorrect",
        "inflation",
    ]
    for kind, found in filter(lambda item: item[1], e.calibration.items()):
        yield doc.Heading(CALIBRATIONS[kind].capitalize(), 3)
        yield table(header, (row(kind, model, own) for model, own in found.items()))


def disclosures(_: Evidence) -> Blocks:
    yield doc.Heading("What to keep in mind")
    yield doc.Bullets(
        [
            "The published study adopted the think judge and the score-mass quotas midway, after "
            "its no-think judge had failed the gate (within-task AUROC 0.471).",
            "Cells marked POSTHOC were added after its results had been seen. No interval is "
            "corrected for the number of cells.",
            "There is one training run an arm, so differences include training noise.",
            "The gate and the arms' size read execution labels, so no arm is wholly verifier-free.",
        ]
    )


ALL = (opening, schedule, pool, selection, evaluation, breakdowns, calibration, disclosures)
