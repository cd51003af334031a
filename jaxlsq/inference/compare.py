"""Choosing between models: information criteria, and F and likelihood-ratio tests."""

import html
from dataclasses import dataclass, fields
from itertools import combinations, pairwise
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.inference.restrictions import SAME
from jaxlsq.inference.wald import chi2_tail, f_tail, ratio

if TYPE_CHECKING:
    import pandas as pd

SAME_SPREAD = 1e-4
"""Two fits are of one y if their total squares agree to this, as they do in single precision."""
NO_WORSE = 1e-4
"""A larger model may lose so much in twice its log-likelihood, by the solver's tolerance."""
NO_WORSE_BY_NODES = 0.3
"""And so much if either is a population's, which is a sum over nodes."""


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Fits side by side; each array has an entry per fit, in the order given.

    The tests are of each fit against the one before it, and are NaN where the two are not nested.
    F is for least squares. `lr` is twice the gain in log-likelihood, for any likelihood.
    """

    names: tuple[str, ...]
    rank: Array
    sse: Array
    aic: Array
    bic: Array
    aic_weight: Array
    fvalue: Array
    f_pvalue: Array
    lr: Array
    lr_pvalue: Array
    notes: tuple[str, ...]

    @property
    def best(self) -> str:
        """The name of the fit with the lowest AIC."""
        return self.names[int(np.argmin(self.aic))]

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        columns = {field.name: getattr(self, field.name) for field in fields(self)[1:-1]}
        return pd.DataFrame(columns, index=pd.Index(self.names, name="fit"))

    def __repr__(self) -> str:
        table = self.to_frame().to_string(na_rep="", float_format="{:.6g}".format)
        return "\n".join([table, "", f"Lowest AIC: {self.best}.", *self.notes])

    def _repr_html_(self) -> str:
        table = self.to_frame().to_html(na_rep="", float_format="{:.6g}".format, escape=True)
        notes = (f"Lowest AIC: {self.best}.", *self.notes)
        return table + "".join(f"<p>{html.escape(note)}</p>" for note in notes)


@dataclass(frozen=True, repr=False, eq=False)
class Maps:
    """Models side by side for each fit of a batch. Each array is `(models, *batch)`.

    A model has NaN where its fit failed, and the others are compared without it.
    """

    names: tuple[str, ...]
    aic: Array
    bic: Array
    aic_weight: Array
    fvalue: Array
    f_pvalue: Array
    lr: Array
    lr_pvalue: Array

    @property
    def winner(self) -> Array:
        """`(*batch,)`: the place in `names` of the lowest AIC; -1 where every fit failed."""
        aic = np.where(np.isnan(self.aic), np.inf, self.aic)
        return np.where(np.isnan(self.aic).all(axis=0), -1, aic.argmin(axis=0))

    @property
    def best(self) -> Array:
        """`(*batch,)`: its name, or an empty one."""
        return np.array([*self.names, ""])[self.winner]

    def __repr__(self) -> str:
        shares = (f"{name}: {np.mean(self.winner == i):.1%}" for i, name in enumerate(self.names))
        return f"Lowest AIC, of {self.winner.size:,} fits. " + "; ".join(shares) + "."


def _maps(fits: dict[str, Any]) -> Maps:
    first = next(iter(fits.values()))
    for name, fit in fits.items():
        if (
            not getattr(fit, "batch_shape", ())
            or fit.batch_shape != first.batch_shape
            or is_traced(fit.sse)
        ):
            raise ValueError("per_fit needs batches of one shape, made outside jit, vmap and grad.")
        if getattr(fit, "pooled_dof", None) is not None:
            raise ValueError(f"{name} is a global fit, whose curves cannot be compared one by one.")
        if np.isnan(fit.loglik[fit.converged]).any():
            raise ValueError(
                f"{name} has no likelihood, so no AIC; a robust fit, for one, has none."
            )
    aic, bic = (np.array([getattr(fit, name) for fit in fits.values()]) for name in ("aic", "bic"))
    tests = [np.full((4, *first.batch_shape), np.nan)]
    with np.errstate(all="ignore"):
        least = np.fmin.reduce(aic, axis=0)
        support = np.where(aic == least, 1.0, np.exp((least - aic) / 2))
        tests += [_tests(*pair) for pair in pairwise(fits.values())]
        weights = support / np.nansum(support, axis=0)
    return Maps(tuple(fits), aic, bic, weights, *np.stack(tests, axis=1))


def compare(*results: Any, per_fit: bool = False, **named: Any) -> Comparison | Maps:
    """Compare fits of the same data, linear or not: `compare(a, b)` or `compare(line=a, cubic=b)`.

    Gives AIC, BIC and Akaike weights, and the F test and the likelihood-ratio test of each fit
    against the one before it. Nesting is checked for regressions; for curves it is the caller's
    claim. A batch counts as one model of all its curves, so a global fit can be tested against
    separate ones. With `per_fit`, batches are compared curve by curve instead, which gives maps.
    """
    fits = {f"fit {i + 1}": fit for i, fit in enumerate(results)} | named
    if len(fits) < 2:
        raise ValueError("compare needs at least two fits.")
    for pair in combinations(fits.items(), 2):
        _check_errors_in_x(*pair)
        _check_curves(*pair, per_fit=per_fit)
    if per_fit:
        return _maps(fits)
    fits = {name: _as_a_whole(fit) for name, fit in fits.items()}
    first = next(iter(fits))
    for name, fit in fits.items():
        _check(name, fit, first, fits[first])
    tests = [(*[np.nan] * 4, ""), *(_nested(*pair) for pair in pairwise(fits.items()))]
    aic, bic, sse, rank = (
        np.array([getattr(fit, name) for fit in fits.values()])
        for name in ("aic", "bic", "sse", "_rank")
    )
    if (is_known := np.array([fit.absolute_sigma for fit in fits.values()])).any():
        # Beside a noise that is known, one that is fitted has one more parameter.
        aic, bic = aic + 2 * ~is_known, bic + np.log(max(fits[first].n_obs, 1)) * ~is_known
    with np.errstate(invalid="ignore"):
        support = np.where(aic == aic.min(), 1.0, np.exp((aic.min() - aic) / 2))
    f, f_pvalue, lr, lr_pvalue, notes = zip(*tests, strict=True)
    return Comparison(
        tuple(fits),
        rank,
        sse,
        aic,
        bic,
        support / support.sum(),
        np.array(f),
        np.array(f_pvalue),
        np.array(lr),
        np.array(lr_pvalue),
        tuple(dict.fromkeys(filter(None, notes))),
    )


def _check_curves(one: tuple[str, Any], other: tuple[str, Any], *, per_fit: bool) -> None:
    """Two batches of one shape must be of the same curves."""
    first, fit = pair = one[1], other[1]
    shapes = {getattr(each, "batch_shape", ()) for each in pair}
    if len(shapes) > 1 or () in shapes or is_traced(first.sse, fit.sse):
        return
    if not per_fit and (differ := first.converged != fit.converged).any():
        raise ValueError(
            f"{differ.sum():,} curves converged in only one of {one[0]} and {other[0]}. Leave "
            "them out of both by mask=, or compare with per_fit=True."
        )
    both = fit.converged & first.converged
    ours, theirs = (np.where(both, each.sst, 0) for each in pair)
    weighted_alike = np.isclose(fit._log_weight, first._log_weight, SAME, SAME) & both
    # Errors in x add to the variance of y by the model's slope, so its sst is its own.
    weighted_alike &= not any(getattr(each, "_measured", None) for each in pair)
    is_other = weighted_alike & ~np.isclose(ours, theirs, SAME_SPREAD, 0, True)
    if (is_other | both & (fit.n_obs != first.n_obs)).any():
        raise ValueError(
            f"{one[0]} and {other[0]} are fits of different y, or of different points."
        )


def _check_errors_in_x(one: tuple[str, Any], other: tuple[str, Any]) -> None:
    """The likelihood has each true x fitted, so it only gains as the errors in x are widened."""
    ours, theirs = (_ratios_of_errors(fit) for _, fit in (one, other))
    if ours is None or theirs is None or not (len(ours) or len(theirs)):
        return
    # The fit with more of them may have omitted the points that the other was never given.
    few, many = sorted((ours, theirs), key=len)
    nearest = many[np.searchsorted(many, few * (1 - SAME_SPREAD)).clip(max=len(many) - 1)]
    if not (len(few) and np.allclose(few, nearest, SAME_SPREAD, 0)):
        raise ValueError(
            f"{one[0]} and {other[0]} have different errors in x, so their likelihoods do not "
            "compare. Give both the same sigma_x and sigma."
        )


def _ratios_of_errors(fit: Any) -> Array | None:
    """The distinct positive values of sigma_x/sigma; None if the data are not at hand."""
    if getattr(fit, "stored", None) or getattr(fit, "parts", None):
        return None
    if is_traced(points := getattr(fit, "_measured", None) or {}):
        return None
    each = points.values() if isinstance(points, dict) else [points]
    ratios = [np.ravel(np.asarray(p.sigma_x).T / np.asarray(p.sigma).T) for p in each]
    found = np.unique(np.concatenate([np.zeros(0), *ratios]))
    return found[found > 0]


def _as_a_whole(fit: Any) -> Any:
    """A batch as one fit of all its converged curves, with one level of noise."""
    fit = getattr(fit, "population", None) or fit
    if not getattr(fit, "batch_shape", ()) or is_traced(fit.sse):
        return fit
    good, plain = np.asarray(fit.converged), fit._least_squares
    names = "sse", "n_obs", "dof", "_log_weight", "loglik", "_parameter_count", "_rank"
    sse, n, dof, log_weight, loglik, count, rank, prior_cost = (
        np.broadcast_to(getattr(fit, name), good.shape)[good].sum()
        for name in (*names, "_prior_cost")
    )
    if getattr(fit, "pooled_dof", None) is not None:
        dof, count, rank = fit.pooled_dof, count + fit._shared_count, rank + fit._shared_count
    if own := getattr(fit, "_levels", (0, 0))[0]:
        count += own * (good.sum() - (not fit._levels[1]))
    if plain and not fit.absolute_sigma and n:
        loglik = log_weight - n * (np.log(2 * np.pi * sse / n) + 1) / 2
    return SimpleNamespace(
        batch_shape=(), converged=good.any(), absolute_sigma=fit.absolute_sigma, sse=sse, n_obs=n,
        dof=dof, loglik=loglik, aic=2 * (count - loglik), _log_weight=log_weight, _rank=rank,
        bic=np.log(max(n, 1)) * count - 2 * loglik, _least_squares=plain, _prior_cost=prior_cost,
        _likelihood=fit._likelihood, _censoring=_censoring(fit),
        _levels=getattr(fit, "_levels", ()), _correlations=_correlations(fit),
    )  # fmt: skip


def _censoring(fit: Any) -> set[int]:
    return getattr(fit, "_censoring", set())


def _correlations(fit: Any) -> tuple[set[str], int]:
    return getattr(fit, "_correlations", (set(), 0))


def _freedom(fit: Any) -> Array:
    """Its `dof`, less the parameters of any correlation: for each fit, if it is a batch."""
    if hasattr(fit, "curves"):
        return fit._freedom
    return fit.dof - _correlations(fit)[1] // max(np.sum(fit.converged), 1)


def _fits_level(fit: Any) -> bool:
    """Whether the level of its noise is one of its parameters."""
    return any(getattr(fit, "_levels", ()))


def _check(name: str, fit: Any, first_name: str, first: Any) -> None:
    if not hasattr(fit, "batch_shape") or is_traced(fit.sse):
        raise TypeError(f"{name} must be the result of a fit, outside jit, vmap and grad.")
    if not fit.converged:
        raise ValueError(f"{name} did not converge, so there is nothing to compare.")
    if np.isnan(fit.loglik):
        raise ValueError(f"{name} has no likelihood, so no AIC; a robust fit, for one, has none.")
    if fit.n_obs != first.n_obs:
        raise ValueError(
            f"{first_name} used {first.n_obs} points and {name} used {fit.n_obs}. Fit both to the "
            "same rows; omitting missing values may have dropped different ones."
        )
    if _censoring(fit) != _censoring(first):
        raise ValueError(
            f"{first_name} and {name} are not censored alike, so their likelihoods do not compare."
        )
    if fit.absolute_sigma != first.absolute_sigma and not any(map(_fits_level, (fit, first))):
        raise ValueError(f"Only one of {first_name} and {name} takes sigma as absolute.")
    ours, theirs = _response(fit), _response(first)
    if ours is not None and theirs is not None and ours.shape == theirs.shape:
        known = np.isfinite(ours - theirs)
        if (abs(ours - theirs)[known] > SAME * abs(theirs[known]).max(initial=0)).any():
            raise ValueError(
                f"{first_name} and {name} are fits of different y, so their AICs do not compare. "
                "For a fit of log(y), lsq.linearized gives an AIC on the scale of y."
            )


def _response(fit: Any) -> Array | None:
    """The values of y, sorted so that the order of the rows does not matter."""
    if not hasattr(type(fit), "fitted"):
        return None
    pairs = zip(*map(jax.tree.leaves, (fit.fitted, fit.residuals)), strict=True)
    return np.sort(np.concatenate([np.ravel(np.asarray(a) + np.asarray(b)) for a, b in pairs]))


def _are_alike(one: Any, other: Any) -> Array:
    """Whether they have one likelihood. The levels of several noises are no part of that."""
    has_levels = len(one._likelihood) > 1 and not one._least_squares
    weighted_alike = np.isclose(one._log_weight, other._log_weight, SAME, SAME) | has_levels
    weighted_alike &= len(_correlations(one)[0] | _correlations(other)[0]) < 2
    return weighted_alike & ({*one._likelihood} == {*other._likelihood} != set())


@np.errstate(all="ignore")
def _tests(one: Any, other: Any) -> Array:
    """`(4, *batch)`: F, the likelihood ratio and their p-values. Priors count as points."""
    sign, extra = np.sign(more := _freedom(one) - _freedom(other)), abs(more) * 1.0
    is_nested = one.converged & other.converged & _are_alike(one, other) & (extra > 0)
    is_plain, dof = one._least_squares and other._least_squares, np.minimum(one.dof, other.dof)
    costs = [fit.sse + fit._prior_cost for fit in (one, other)]
    gain = np.where(is_plain and is_nested, sign * (costs[0] - costs[1]), np.nan)
    noise = 1.0 if one.absolute_sigma else ratio(np.where(sign > 0, other.sse, one.sse), dof)
    f = ratio(np.where(gain >= -SAME * costs[0], np.maximum(gain, 0), np.nan), extra) / noise
    # The cost of priors is in the unit of the sse, if that is of one noise which is not known.
    penalties = [
        fit._prior_cost / (noise if is_plain and np.any(fit._prior_cost) else 1)
        for fit in (one, other)
    ]
    lr = sign * (2 * (other.loglik - one.loglik) + penalties[0] - penalties[1])
    slack = NO_WORSE_BY_NODES if any(hasattr(fit, "curves") for fit in (one, other)) else NO_WORSE
    lr = np.where(is_nested & (lr >= -slack), np.maximum(lr, 0), np.nan)
    f_pvalue = f_tail(f, extra, dof + (np.inf if one.absolute_sigma else 0))
    return np.array([f, f_pvalue, lr, chi2_tail(lr, extra)])


def _nested(one: tuple[str, Any], other: tuple[str, Any]) -> tuple[Any, ...]:
    """The `_tests`, and any caveat."""
    (small_name, small), (big_name, big) = sorted([one, other], key=lambda pair: -_freedom(pair[1]))
    pair, none = f"{small_name} and {big_name}", [np.nan] * 4
    nested = big._contains(small) if hasattr(big, "_contains") else None
    if not (_freedom(small) > _freedom(big) and _are_alike(small, big)) or nested is False:
        return *none, f"No test for {pair}: they are not nested fits with one likelihood."
    if np.isnan(found := _tests(small, big)).all():
        return *none, f"No test for {pair}: the larger model fits worse."
    caveat = "" if nested else "The tests hold only if the smaller model is a case of the larger."
    if hasattr(big, "curves"):
        caveat += " Zero is the bound of a deviation, so a test of one has twice its true p-value."
    if getattr(big, "cov_type", "classical") != "classical":
        caveat += " They assume even, independent noise; f_test uses a regression's own covariance."
    return *found, caveat.strip()
