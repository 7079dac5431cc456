"""A correct Python solution to any task, with one line for each of its steps."""

from qwen_lesion.companions.banking import tasks
from qwen_lesion.companions.banking.records import Task

EXPRESSIONS = {
    "reverse": "xs[::-1]",
    "sort_asc": "sorted(xs)",
    "sort_desc": "sorted(xs, reverse=True)",
    "unique_stable": "list(dict.fromkeys(xs))",
    "dedup_adjacent": "[x for i, x in enumerate(xs) if i == 0 or x != xs[i - 1]]",
    "abs_all": "[abs(x) for x in xs]",
    "square": "[x * x for x in xs]",
    "negate": "[-x for x in xs]",
    "running_sum": "[sum(xs[:i + 1]) for i in range(len(xs))]",
    "adjacent_diff": "[xs[i + 1] - xs[i] for i in range(len(xs) - 1)]",
    "add_k": "[x + {k} for x in xs]",
    "mul_k": "[x * {k} for x in xs]",
    "mod_k": "[x % {k} for x in xs]",
    "take_k": "xs[:{k}]",
    "drop_k": "xs[{k}:]",
    "rotate_k": "xs[{k}:] + xs[:{k}]",
}
SHORT_ROTATION = "xs[{k} % len(xs):] + xs[:{k} % len(xs)] if xs else []"


def reference(task: Task) -> str:
    steps, lines = tuple(task["target_ops"]), []
    for index, step in enumerate(steps):
        template, k = EXPRESSIONS[step.partition("(")[0]], tasks.STEPS[step][1]
        cases = task["visible"] + task["hidden"]
        shortest = min(len(tasks.apply(steps[:index], case["input"])) for case in cases)
        if step.startswith("rotate_k") and shortest < k:
            template = SHORT_ROTATION
        start = "return" if index == len(steps) - 1 else "xs ="
        lines.append(f"    {start} {template.format(k=k).replace('+ -', '- ')}\n")
    return "def transform(xs):\n" + "".join(lines)
