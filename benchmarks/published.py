"""VC-BML's published setting: the memory that its dearest stage needs, and one whole step.

python -m benchmarks.published --data-dir DIR

Memory is the compiler's analysis, on this machine's backend, of the program that an accelerator
runs: all 6 components and 5 weight samples under `vmap`.
"""

import argparse
from typing import Any

import numpy as np

from benchmarks import common
from cljax.engine import programs
from cljax.engine.devices import Layout
from cljax.engine.loop import Group
from cljax.experiment import build_data
from cljax.experiment.config import resolve
from cljax.model import building

_CIFAR_STAGE = 1  # It has the most inner steps.


def group_for(data_dir: str | None, **given: Any) -> Group:
    config = resolve("vcbml", "four-domains", budget="paper", given=given)
    stream = build_data.stream_of(config, build_data.datasets_of(config, data_dir), 0)
    layout, run = Layout(), building.run_of(config, stream, 0, every_stage=False)
    inputs = layout.share(stream.inputs())
    return Group([run], layout, inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    data_dir, rows = parser.parse_args().data_dir, []
    for given in ({}, {"remat": False}, {"chunk_size": 32}):
        group = group_for(data_dir, vectorize="always", **given)
        arguments = group.training_arguments(_CIFAR_STAGE, 0, 1)
        program = group.layout.jitted(programs.train, 4, donate=True).lower(*arguments).compile()
        name = ", ".join(f"`{key}={value}`" for key, value in given.items()) or "the preset"
        rows.append(
            common.shown(setting=name, gigabytes=round(common.peak_bytes(program) / 1e9, 1))
        )

    group = group_for(data_dir)
    before = group.to_host(group.state)[0].params.mean["head"]
    next(kind for kind, _ in group.advance(lambda kind: 1) if kind == "train")
    after = group.to_host(group.state)[0].params.mean["head"]
    step = common.shown(
        loss=round(group.records[0].stages[0]["loss"], 3),
        median_move=float(np.median(np.abs(after["kernel"] - before["kernel"])[0])),
    )
    common.save("published", rows, first_step=step)


if __name__ == "__main__":
    main()
