"""Training speed on a GPU or TPU, through the real loop.

python -m benchmarks.accelerator --data-dir DIR

Only MNIST is read. The episodes come from the generated data, which have the same shape as the
four data sets.
"""

import argparse
from typing import Any

from benchmarks import common
from cljax.engine.devices import layout_of
from cljax.experiment.config import Config, resolve, settings_of
from cljax.experiment.presets import BENCHMARKS


def timed(config: Config, data_dir: str | None) -> tuple[float, float]:
    """The seconds that training takes once compiled, and those spent compiling."""
    layout = layout_of(config.family == "episodic", len(config.seeds), 1, len(config.seeds))
    before, train = layout.compile_seconds, common.trainer(config, data_dir, layout)
    seconds = common.interleaved({"train": lambda: train().state}, 1)["train"]
    return seconds, layout.compile_seconds - before


def episodic(method: str, budget: str, episodes: int) -> Config:
    """`four-domains`' settings at its dearest stage, the second, on one generated data set."""
    preset = BENCHMARKS["four-domains"].budgets.get(budget, {})
    given = {
        n: v[1] if isinstance(v, list) else v for n, v in preset.items() if n in settings_of(method)
    }
    given |= {"domains": "textures", "episodes": episodes, "task_free": True}
    return resolve(method, given=given)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    data_dir = parser.parse_args().data_dir
    rows: list[dict[str, Any]] = []

    def add(work: str, config: Config, units: int, unit: str) -> None:
        seconds, compiling = timed(config, data_dir)
        time = f"{1e3 * seconds / units:.3g} ms {unit}"
        rows.append(common.shown(work=work, training=time, compile_seconds=round(compiling)))
        common.save("accelerator", rows)

    for seeds in (1, 32):
        config = resolve("quantile", "rotated-mnist", seeds=range(seeds))
        add(f"`quantile` on `rotated-mnist`, {seeds} under one `vmap`", config, seeds, "a seed")
    for method, budget, episodes in (
        ("maml", "cpu", 1000),
        ("routed", "cpu", 1000),
        ("vcbml", "paper", 32),
    ):
        config = episodic(method, budget, episodes)
        add(f"`{method}` at the `{budget}` budget", config, episodes, "an episode")


if __name__ == "__main__":
    main()
