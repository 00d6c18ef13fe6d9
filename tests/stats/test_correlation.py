import numpy as np
import pytest
from scipy import stats

from guard.stats.correlation import partial_correlation, pearson, ratio_error, reliability

X, Y, Z = np.random.default_rng(0).random((3, 12))


def test_pearson_agrees_with_scipy():
    assert pearson(X, Y) == pytest.approx(stats.pearsonr(X, Y).statistic)


def test_constant_scores_zero_despite_rounding():
    assert pearson([0.3, 0.1 + 0.2, 0.3], [0, 1, 0]) == 0


def test_partial_correlation_agrees_with_the_textbook_formula():
    xy, xz, yz = (stats.pearsonr(a, b).statistic for a, b in ((X, Y), (X, Z), (Y, Z)))
    expected = (xy - xz * yz) / np.sqrt((1 - xz**2) * (1 - yz**2))
    assert partial_correlation(X, Y, Z) == pytest.approx(expected)


def test_linear_copy_of_the_control_has_no_partial_correlation():
    assert np.isnan(partial_correlation(0.5 * Z + 0.1, Y, Z))


def test_reliability_is_the_signals_share_of_the_variance():
    rates, samples = np.linspace(0.3, 0.7, 200), np.full(200, 20)
    noise = rates * (1 - rates) / samples
    expected = pytest.approx(rates.var() / (rates.var() + noise.mean()), abs=0.02)
    assert reliability(rates, samples, np.full(200, np.nan)) == expected
    assert reliability(rates, samples * 1000, np.sqrt(noise)) == expected


def test_ratio_error_of_equal_weights_is_the_standard_error_of_the_mean():
    assert ratio_error(X, np.ones(12)) == pytest.approx(stats.sem(X))
