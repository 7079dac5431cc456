from qwen_lesion.report import style
from qwen_lesion.report.plots import development
from qwen_lesion.report.result import Result


def test_a_candidate_is_drawn_only_for_the_bounds_that_it_was_tried_on(explored, monkeypatch):
    short = {"family": "heads", "passed": False, "target_drop": 0.5}
    ratio = {"perplexity_ratio": {"estimate": 1.2}}
    others = {"off_target_drops": {"facts": 0.1}}
    screened = [
        short | {"size": 1},
        short | ratio | {"size": 2},
        short | ratio | others | {"size": 4},
    ]
    for split in explored["gates"]["L1"]["splits"]:
        split["screened"] = screened
    monkeypatch.setattr(style, "png", lambda figure: figure)
    drops, _, fluency, _ = development.sizes(Result(explored)).png.axes

    def means(axes):
        return [dict(line.get_xydata()) for line in axes.lines if line.get_marker() != "None"]

    assert means(drops) == [{1: 0.5, 2: 0.5, 4: 0.5}, {4: 0.1}]
    assert means(fluency) == [{2: 1.2, 4: 1.2}]
