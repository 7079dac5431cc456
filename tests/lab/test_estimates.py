import math

import numpy as np
import pytest
import scipy.stats
from sklearn.metrics import roc_auc_score

from qwen_lesion.lab.estimates import Estimator


def independent(count):
    return Estimator([str(k) for k in range(count)])


@pytest.mark.parametrize("right", [0, 1, 13, 20])
def test_accuracy_has_wilsons_interval(right):
    found = independent(20).accuracy(np.arange(20) < right)
    wanted = scipy.stats.binomtest(right, 20).proportion_ci(method="wilson")
    assert (found, found.low, found.high) == pytest.approx((right / 20, *wanted))


@pytest.mark.parametrize("gain, loss", [(0, 0.02), (0, 0.1), (0.05, 0.5), (0.2, 0.2), (0, 0.95)])
def test_a_change_of_accuracy_reaches_its_coverage_on_20_items(gain, loss):
    covered, places = 0, np.arange(20)
    for gained in range(21):
        for lost in range(21 - gained):
            found = independent(20).accuracy_change(places < lost, places >= 20 - gained)
            assert -1 <= found.low <= found == (gained - lost) / 20 <= found.high <= 1
            if found.low <= gain - loss <= found.high:
                counts, shares = [gained, lost, 20 - gained - lost], [gain, loss, 1 - gain - loss]
                covered += scipy.stats.multinomial.pmf(counts, 20, shares)
    assert covered > 0.93


def test_copies_of_an_item_narrow_no_interval():
    values = np.random.RandomState(0).rand(30)
    alone, copied = independent(30), Estimator([str(k) for k in range(30)] * 4)
    for statistic, given in [(Estimator.mean, values), (Estimator.accuracy, values > 0.5)]:
        one, four = statistic(alone, given), statistic(copied, np.tile(given, 4))
        assert (four.low, four.high) == pytest.approx((one.low, one.high))


def test_a_mean_and_an_auroc_agree_with_their_references():
    random = np.random.RandomState(1)
    right = random.rand(200) < 0.6
    scores = random.randn(200) + right
    mean, auroc = independent(200).mean(scores), independent(200).auroc(scores, right)
    wanted = scipy.stats.ttest_1samp(scores, 0).confidence_interval()
    assert (mean.low, mean.high) == pytest.approx(wanted, abs=0.015)
    assert auroc == pytest.approx(roc_auc_score(right, scores)) and auroc.low < auroc < auroc.high


def test_too_little_evidence_gives_no_figure_or_no_interval():
    scores = np.arange(20.0)
    assert math.isnan(independent(20).auroc(scores, scores > 15))
    perfect = independent(20).auroc(scores, scores > 9)
    assert perfect == 1 and math.isnan(perfect.low)
    few = independent(4).mean(scores[:4])
    assert few == 1.5 and math.isnan(few.low)
    assert math.isnan(independent(20).mean(np.r_[scores[1:], math.nan]))
