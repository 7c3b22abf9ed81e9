"""The surrogate's mathematics, against finite differences, scikit-learn and numerical integration."""

import numpy as np
import pytest
from scipy import stats
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor, kernels

from tuner.methods.surrogate import crashes
from tuner.methods.surrogate.acquisition import expected_improvement
from tuner.methods.surrogate.gaussian_process import (
    JITTER,
    Inputs,
    Kernel,
    Posterior,
    fit_kernel,
    log_prior,
    negative_log_likelihood,
)
from tuner.methods.surrogate.model import warp

GROUPS = np.array([0, 1, 1, 2])  # the second dimension is a choice with two options
UNUSED = 1e9  # a length scale so long that scikit-learn ignores the column


def random_kernel(rng):
    mean, sd = log_prior(GROUPS)
    return Kernel(GROUPS, rng.normal(mean, sd))


def random_inputs(rng, count, configs):
    trial = rng.integers(len(configs), size=count)
    return Inputs(configs[trial], rng.choice([0, 0.3, 0.6, 1], count), trial)


@pytest.mark.parametrize("seed", range(5))
def test_the_gradient_matches_finite_differences(seed):
    rng = np.random.default_rng(seed)
    kernel = random_kernel(rng)
    inputs = random_inputs(rng, 25, rng.random((12, 4)))
    values = rng.normal(size=25)

    def loss(logs):
        return negative_log_likelihood(Kernel(GROUPS, logs), inputs, values)[0]

    steps = 1e-4 * np.eye(len(kernel.logs))
    expected = [(loss(kernel.logs + step) - loss(kernel.logs - step)) / 2e-4 for step in steps]
    assert negative_log_likelihood(kernel, inputs, values)[1] == pytest.approx(expected, rel=1e-4, abs=1e-5)


def as_columns(inputs):
    return np.column_stack([inputs.features, inputs.time, inputs.trial])


def library_process(kernel, inputs, values):
    """The same prior, written in scikit-learn's kernels over the columns of `as_columns`."""
    configs = kernel.signal_variance * kernels.Matern([*kernel.length_scales, UNUSED, UNUSED], nu=2.5)
    same_trial = kernel.trial_variance * kernels.RBF([*[UNUSED] * 5, 1e-3])
    over_time = kernels.RBF([*[UNUSED] * 4, kernel.time_scale, UNUSED])
    trend = kernels.PairwiseKernel(metric=lambda a, b, gamma: 1 + a[4] * b[4])
    covariance = (configs + same_trial) * over_time + trend
    process = GaussianProcessRegressor(covariance, alpha=kernel.noise_variance + JITTER, optimizer=None)
    return process.fit(as_columns(inputs), values)


@pytest.mark.parametrize("seed", range(3))
def test_the_posterior_and_the_likelihood_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    kernel = random_kernel(rng)
    configs = rng.random((16, 4))
    inputs = random_inputs(rng, 20, configs[:10])
    asked = random_inputs(rng, 12, configs)
    values = rng.normal(size=20)
    library = library_process(kernel, inputs, values)
    expected = library.predict(as_columns(asked), return_std=True)
    np.testing.assert_allclose(Posterior(kernel, inputs, values).predict(asked), expected, atol=1e-6)
    loss = negative_log_likelihood(kernel, inputs, values)[0] + 10 * np.log(2 * np.pi)
    assert loss == pytest.approx(-library.log_marginal_likelihood_value_)


def test_pending_trials_shrink_the_variance_and_leave_the_mean():
    rng = np.random.default_rng(0)
    kernel = random_kernel(rng)
    configs = rng.random((16, 4))
    inputs, pending, asked = (random_inputs(rng, count, configs) for count in (12, 4, 8))
    values = rng.normal(size=12)
    mean, sd = Posterior(kernel, inputs + pending, values).predict(asked)
    assert mean == pytest.approx(Posterior(kernel, inputs, values).predict(asked)[0])
    library = library_process(kernel, inputs + pending, np.zeros(16))
    assert sd == pytest.approx(library.predict(as_columns(asked), return_std=True)[1])


def test_fitting_finds_the_dimension_that_matters():
    features = np.random.default_rng(0).random((40, 4))
    kernel = fit_kernel(GROUPS, Inputs(features, np.ones(40), np.arange(40)), np.sin(7 * features[:, 3]))
    assert kernel.length_scales[3] < kernel.length_scales[:3].min() / 3


def test_the_crash_model_matches_scikit_learn():
    rng = np.random.default_rng(0)
    kernel = random_kernel(rng)
    features = rng.random((30, 4))
    has_crashed = features[:, 0] + features[:, 3] > 1.2
    linear = crashes.LINEAR_VARIANCE * kernels.DotProduct(crashes.LINEAR_VARIANCE**-0.5)
    local = crashes.LOCAL_VARIANCE * kernels.Matern(kernel.length_scales, nu=2.5)
    library = GaussianProcessClassifier(linear + local, optimizer=None).fit(features - 0.5, ~has_crashed)
    chances = crashes.CrashModel(kernel, features, has_crashed).success_chance(features)
    assert chances == pytest.approx(library.base_estimator_.pi_, abs=1e-3)


@pytest.mark.parametrize(("mean", "sd"), [(0, 1), (-2, 0.7), (3, 0.1)])
def test_expected_improvement_matches_its_integral(mean, sd):
    expected = stats.norm(mean, sd).expect(lambda value: value - 0.5, lb=0.5, ub=mean + 12 * sd)
    assert expected_improvement(np.array(mean), np.array(sd), 0.5) == pytest.approx(expected, rel=1e-5)


def test_warping_keeps_the_order_whatever_the_scale_and_survives_an_exploded_loss():
    values = np.array([-1e300, *np.linspace(-1, -0.5, 9)])
    assert (np.diff(warp(values)) > 0.1).all()
    assert warp(1e-9 * values) == pytest.approx(warp(values))
    assert warp(np.full(3, 7.0)) == pytest.approx(0)
