"""The command line of `cljax.score`. It answers a bad request before JAX has loaded."""

from collections.abc import Sequence

from cljax.model import commands
from cljax.model.settings import GENERAL, flag
from cljax.terminal import exit_status

_OF_EPISODES = ("test_ways", "test_shots", "test_queries", "test_episodes")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs `python -m cljax.score` with these arguments, and returns the exit status."""
    parser = commands.parser_of("score", "Tests a model on labelled data, and trains on nothing.")
    parser.add_argument("sources", metavar="DATA", nargs="+", help="what --data takes")
    parser.add_argument("--data-dir", metavar="DIR", help="where named data sets are kept")
    parser.add_argument("--label-column", metavar="NAME", help="default: the model's")
    for name in _OF_EPISODES:
        parser.add_argument(flag(name), metavar="N", type=int, help=GENERAL["episodic"][name].help)

    def command() -> None:
        options = parser.parse_args(arguments)
        named = {name: getattr(options, name) for name in (*_OF_EPISODES, "label_column")}
        given = {name: value for name, value in named.items() if value is not None}
        model = commands.opened(options)
        from cljax.experiment import scoring

        print(scoring.table_of(model, options.sources, options.data_dir, given).for_terminal())

    return exit_status(command)
