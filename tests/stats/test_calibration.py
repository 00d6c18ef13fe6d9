import numpy as np
import pytest
from sklearn.metrics import brier_score_loss

from guard.stats.calibration import brier, examples_needed, expected_calibration_error, threshold_at


@pytest.mark.parametrize("examples", [99, 199, 999])
def test_new_scores_cross_the_threshold_at_the_stated_rate(examples):
    samples = np.random.default_rng(0).uniform(size=(2000, examples))
    # A uniform score exceeds t with a chance of 1 - t.
    rates = [1 - threshold_at(sample, 0.01) for sample in samples]
    assert np.mean(rates) == pytest.approx(0.01, rel=0.07)


def test_too_few_scores_give_the_highest():
    assert examples_needed(0.01) == 99
    assert threshold_at([0.2, 0.7, 0.1], 0.01) == 0.7


def test_brier_and_calibration_error():
    labels, probabilities = [1, 0, 1, 1], [0.25, 0.25, 0.95, 1.0]
    assert brier(labels, probabilities) == pytest.approx(brier_score_loss(labels, probabilities))
    # Half the rows claim 0.25 and show 0.5; half claim 0.975 and show 1.
    assert expected_calibration_error(labels, probabilities) == pytest.approx(0.1375)
