import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.vision.scoring.scores import Scores, interval


@pytest.mark.parametrize(
    ("right", "count", "expected"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (29, 29, (0.8830, 1))],
)
def test_wilson_intervals_match_newcombes_published_values(right, count, expected):
    """Statistics in Medicine 17 (1998), 857 to 872, for the score method."""
    assert interval(right, count) == pytest.approx(expected, abs=5e-5)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=2, max_size=40))
def test_per_class_scores_match_their_definitions(pairs):
    labels, predictions = np.array(pairs).T
    logits = torch.eye(5)[predictions]
    scores, f1s = Scores(5).add(logits[:1], labels[:1]).add(logits[1:], labels[1:]), []
    for number, row in enumerate(scores.by_class("abcde")):
        found = [label == number for label, prediction in pairs if prediction == number]
        wanted = [prediction == number for label, prediction in pairs if label == number]
        precision, recall = (np.mean(hits) if hits else None for hits in (found, wanted))
        f1 = 2 / (1 / precision + 1 / recall) if any(found) else 0 if found or wanted else None
        assert [row[key] for key in ("samples", "precision", "recall", "f1")] == pytest.approx(
            [len(wanted), precision, recall, f1]
        )
        f1s += [f1] * (f1 is not None)
    assert scores.summary()["macro_f1"] == pytest.approx(np.mean(f1s))
    assert scores.summary()["baseline_accuracy"] == max(map(list(labels).count, range(5))) / len(pairs)


@pytest.mark.parametrize(("classes", "expected"), [(6, None), (10, 0.5)])
def test_top_5_is_only_for_many_classes(classes, expected):
    logits = -torch.arange(classes).float().expand(2, -1)
    assert Scores(classes).add(logits, np.array([4, 5])).summary().get("top5_accuracy") == expected
