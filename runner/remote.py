"""The measuring step as a separate command, which is given problems and never the seed (S38).

The two ends exchange JSON Lines on the command's standard input and output. The far end holds the
bundle and the model, and writes nothing to disk.
"""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict, replace

from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.prereg.decide.study import Study
from qwen_lesion.prereg.measure.source import LesionSpec, Measure, Measurement
from qwen_lesion.prereg.seal.bundle import Bundle
from qwen_lesion.readout import Frame
from qwen_lesion.runner import machine


def load(frozen: Bundle, study: Study, options: Json) -> tuple[Measure, Json]:
    """A bundle's engine in this process, once the model's files have the recorded hashes."""
    engine, facts = machine.start(study.protocol, options, study.results["register"]["model"])
    return replace(engine, means=frozen.means(study), probe=study.results["probe"]).measure, facts


def serve(frozen: Bundle, study: Study, options: Json) -> None:
    with redirect_stdout(sys.stderr):
        measure, facts = load(frozen, study, options)
    print(json.dumps({"bundle": frozen.sha256, "facts": facts}), flush=True)
    for request in map(json.loads, sys.stdin):
        ask, frame = request["ask"], request["ask"]["frame"]
        ask["frame"] = Frame(**frame | {"examples": tuple(map(tuple, frame["examples"]))})
        ask["cut"] = ask["cut"] and LesionSpec.parse(ask["cut"])
        for rows in measure(Measurement(**ask), request["texts"]):
            print(json.dumps({"rows": list(rows.items())}), flush=True)
        print(json.dumps({"rows": None}), flush=True)


@contextmanager
def connect(frozen: Bundle, study: Study, options: Json) -> Iterator[tuple[Measure, Json]]:
    """What `load` gives, from the command in `options["measure_with"]` if there is one."""
    if not options["measure_with"]:
        yield load(frozen, study, options)
        return
    pipe = subprocess.PIPE
    process = subprocess.Popen(shlex.split(options["measure_with"]), stdin=pipe, stdout=pipe)
    assert process.stdin and process.stdout
    requests, replies = process.stdin, process.stdout

    def receive() -> Json:
        try:
            return dict(json.loads(replies.readline()))
        except (ValueError, TypeError):
            raise Refusal(
                "the measuring command ended, or printed something else: run this again"
            ) from None

    def measure(ask: Measurement, texts: Sequence[str]) -> Iterator[dict[int, Json]]:
        requests.write(json.dumps({"ask": asdict(ask), "texts": texts}).encode() + b"\n")
        requests.flush()
        while (rows := receive()["rows"]) is not None:
            yield dict(rows)

    try:
        if (hello := receive()).get("bundle") != frozen.sha256:
            raise Refusal("the measuring command holds another bundle: give it this one")
        yield measure, hello["facts"]
    finally:
        with suppress(OSError):
            requests.close()  # the far end leaves when its input does
        replies.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
