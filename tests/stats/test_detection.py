import numpy as np
import pytest
from scipy import stats
from sklearn.isotonic import IsotonicRegression
from sklearn.metrics import roc_auc_score

from guard.stats.detection import binary_auroc, d_prime
from guard.stats.equivalence import equivalence_bound
from guard.stats.monotone import limit_at_zero, monotone_fit


def answers(pairs, yeses):
    return np.arange(pairs) < yeses


@pytest.mark.parametrize(
    ("pairs", "hits", "false_alarms", "published_d_prime", "published_auroc"),
    [
        (100, 100, 0, 5.1517, 1.0),
        (74, 70, 66, 0.370, 0.527),
        (88, 2, 0, 0.531, 0.511),
        (88, 26, 28, -0.065, 0.489),
    ],
)
def test_published_counts_give_the_published_figures(
    pairs, hits, false_alarms, published_d_prime, published_auroc
):
    both = answers(pairs, hits), answers(pairs, false_alarms)
    assert d_prime(*both) == pytest.approx(published_d_prime, abs=6e-4)
    assert binary_auroc(*both) == pytest.approx(published_auroc, abs=6e-4)


def test_estimators_agree_with_scipy_and_scikit_learn():
    hits, false_alarms = answers(50, 31), answers(50, 12)
    assert d_prime(hits, false_alarms) == pytest.approx(stats.norm.ppf(0.62) - stats.norm.ppf(0.24))
    expected = roc_auc_score([1] * 50 + [0] * 50, [*hits, *false_alarms])
    assert binary_auroc(hits, false_alarms) == pytest.approx(expected)


def test_the_equivalence_bound_is_where_scipys_two_one_sided_tests_turn():
    values = np.random.default_rng(0).normal(0.02, 0.2, 400)
    bound = equivalence_bound(lambda rows: values[rows].mean(), range(400), 0.5, draws=4000)
    assert stats.ttest_1samp(values, bound, alternative="less").pvalue == pytest.approx(
        0.05, abs=0.015
    )
    assert stats.ttest_1samp(values, -bound, alternative="greater").pvalue < 0.05


def test_a_few_clusters_that_agree_do_not_show_equivalence():
    assert equivalence_bound(lambda rows: 0.0, range(5), 0.5) > 0.2
    assert equivalence_bound(lambda rows: 0.0, range(500), 0.5) < 0.005


def test_the_monotone_fit_agrees_with_scikit_learn():
    x = np.repeat([0.1, 0.2, 0.3, 0.4, 0.5], 10)
    y = np.repeat([0.1, 0.4, 0.2, 0.6, 0.5], 10) + np.random.default_rng(0).normal(0, 0.02, 50)
    knots, values = monotone_fit(x, y)
    assert values == pytest.approx(
        IsotonicRegression(out_of_bounds="clip").fit(x, y).predict(knots)
    )


@pytest.mark.parametrize("intercept", [0.0, 0.4])
def test_the_limit_at_zero_recovers_an_intercept(intercept):
    x = np.linspace(0.2, 0.6, 100)
    assert limit_at_zero(x, intercept + x) == pytest.approx(intercept)
    assert np.isnan(limit_at_zero(np.ones(100), x))
