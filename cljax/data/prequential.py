"""Two answers that need no learning, to set beside a test-then-train result."""

import collections

import numpy as np

from cljax.data.streams import Stream


def references(stream: Stream) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The labels of a stream's first showings, and what two simple rules predict for each.

    "last_label" repeats the label before, and "majority" gives the commonest so far, or the mean
    of a regression's targets. Both know nothing at first: they give -1, or a target of 0.
    """
    parts = []
    for feed in stream.stages:
        for start in range(0, feed.epoch_steps, feed.chunk):
            stop = min(start + feed.chunk, feed.epoch_steps)
            assert feed.fresh is not None
            parts.append(feed.plan(start, stop).y[feed.fresh(start, stop)])
    y = np.concatenate(parts)
    if stream.regression:
        usual = (np.cumsum(y, axis=0, dtype=float) - y) / np.arange(len(y)).clip(1)[:, None]
        return y, {"last_label": np.concatenate([0 * y[:1], y[:-1]]), "majority": usual}
    counts: collections.Counter[int] = collections.Counter()
    leaders = [-1]
    for label in y[:-1].tolist():
        counts[label] += 1
        leaders.append(label if counts[label] > counts[leaders[-1]] else leaders[-1])
    return y, {"last_label": np.append(-1, y[:-1]), "majority": np.array(leaders)}
