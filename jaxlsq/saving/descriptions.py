"""Models and options as plain values, and back. A user's function is not stored."""

import dataclasses
from typing import Any

from jaxlsq.models import as_model, asymmetric, curves, peaks, splines, spots, steps
from jaxlsq.models.combined import Product, Sum
from jaxlsq.models.convolved import Convolved, Response
from jaxlsq.models.joint import Joint, Member
from jaxlsq.models.terms import Terms
from jaxlsq.models.wrapped import Expression, Wrapped
from jaxlsq.noise import likelihoods, variances
from jaxlsq.noise.base import Gaussian, Noise, Robust
from jaxlsq.noise.blocks import Blocks
from jaxlsq.noise.normal import Normal
from jaxlsq.noise.parameters import Parameter
from jaxlsq.noise.priors import Priors
from jaxlsq.noise.serial import Serial
from jaxlsq.noise.vectors import Vectors
from jaxlsq.problem.expressions import Formula
from jaxlsq.problem.options import Options, loss_and_sigma, noise_of
from jaxlsq.saving.regressions import describe_encoder

_READY: dict[str, Any] = {
    "polynomial": curves.Polynomial,
    "line": curves.Line,
    "constant": curves.Constant,
    "exponential": curves.Exponential,
    "power_law": curves.PowerLaw,
    "sine": curves.Sine,
    "damped_sine": curves.DampedSine,
    "logistic": curves.Logistic,
    "hill": curves.Hill,
    "michaelis_menten": curves.MichaelisMenten,
    "gaussian": peaks.Gaussian,
    "lorentzian": peaks.Lorentzian,
    "voigt": peaks.Voigt,
    "gaussian2d": spots.Gaussian2d,
    "rotated_gaussian2d": spots.RotatedGaussian2d,
    "pseudo_voigt": peaks.PseudoVoigt,
    "skewed_gaussian": asymmetric.SkewedGaussian,
    "exponential_gaussian": asymmetric.ExponentialGaussian,
    "doniach_sunjic": asymmetric.DoniachSunjic,
    "fano": asymmetric.Fano,
    "step": steps.Step,
    "arctan_step": steps.ArctanStep,
    "rectangle": steps.Rectangle,
    "stretched_exponential": curves.StretchedExponential,
    "spline": splines.Spline,
}
"""By their names in a file, which must not change when the classes' do."""
_PAIRS = {"sum": Sum, "product": Product}
_LIKELIHOODS = {
    "rician": likelihoods.Rician(),
    "poisson_gaussian": likelihoods.PoissonGaussian(),
    "binomial": likelihoods.Binomial(),
}
_FORMS = variances.NAMED | {"known": variances.Variance(), "constant": variances.Constant()}


class NotGivenError(ValueError):
    """The fit used a function, which has not been passed again."""


def _name_of(value: Any, table: dict[str, Any]) -> str | None:
    return next((name for name, each in table.items() if each == value), None)


def describe_model(model: Any) -> dict[str, Any]:
    if kind := _name_of(type(model), _READY):
        fields: dict[str, Any] = {
            "name": model.name,
            "names": [*model.names],
            "unit": model.is_unit,
        }
        return {"kind": kind, **fields} | ({"knots": [*model.knots]} if kind == "spline" else {})
    if kind := _name_of(type(model), _PAIRS):
        return {
            "kind": kind,
            "name": model.name,
            "of": [*map(describe_model, (model.left, model.right))],
        }
    if isinstance(model, Convolved):
        fields = {"x": model.response.x, "response": model.response.weights}
        fields |= {"shift": model.shift, "causal": model.causal}
        return {"kind": "convolved", "of": [describe_model(model.model)], **fields}
    if isinstance(model, Joint):
        members = [m._asdict() | {"function": describe_model(m.function)} for m in model.members]
        return {"kind": "joint", "members": members, "only": model.only}
    if isinstance(model, Wrapped):
        fields = {"names": [*model.names], "starts": dict(model.starts), "prefix": model.prefix}
        return {"kind": "wrapped", "of": describe_model(model.function), **fields}
    if isinstance(model, Formula):
        return {"kind": "expression", "text": model.text, "variables": [*model.variables]}
    if isinstance(model, Terms):
        return {
            "kind": "terms",
            "encoder": describe_encoder(model.encode),
            "names": [*model.param_names],
            "intercept": model.intercept,
        }
    return {"kind": "function", "name": getattr(model, "__name__", type(model).__name__)}


def model_of(stored: dict[str, Any], given: Any = None, x: Any = None) -> Any:
    """The model, or the one that is `given` in its place: for a joint fit, a dict by experiment."""
    if (kind := stored["kind"]) == "joint":
        if not isinstance(given, dict | None):
            raise TypeError("For a joint fit, model must be a dict by experiment.")
        members = (
            Member(
                **m | {"function": model_of(m["function"], (given or {}).get(m["name"]), m["x"])}
            )
            for m in stored["members"]
        )
        return Joint(tuple(members), stored["only"])
    if kind == "terms":
        # `load` has put the encoder in the place of the model.
        return Terms(tuple(stored["names"]), stored["intercept"], given)
    if given is not None:
        return as_model(given, x)
    if kind in _READY:
        more = {"knots": tuple(stored["knots"])} if kind == "spline" else {}
        return _READY[kind](stored["name"], tuple(stored["names"]), stored["unit"], **more)
    if kind in _PAIRS:
        left, right = map(model_of, stored["of"])
        return _PAIRS[kind](left, right, stored["name"])
    if kind == "convolved":
        response = Response(stored["x"], stored["response"])
        return Convolved(model_of(stored["of"][0]), response, stored["shift"], stored["causal"])
    if kind == "expression":
        return Formula.parse(stored["text"], stored["variables"])
    if kind == "wrapped":
        inner = model_of(stored["of"])
        wrapper = Expression if isinstance(inner, Formula) else Wrapped
        return wrapper(
            inner, tuple(stored["names"]), tuple(stored["starts"].items()), stored["prefix"]
        )
    raise NotGivenError(f"The fit used the function {stored['name']}. Pass it to load, as model.")


def ready_terms(stored: dict[str, Any]) -> Any:
    """The sum of the model's ready terms, which needs none of the user's functions; or None."""
    if (kind := stored["kind"]) == "joint":
        members = (m | {"function": ready_terms(m["function"])} for m in stored["members"])
        return Joint(tuple(Member(**m) for m in members), stored["only"])
    if kind in ("sum", "convolved"):
        return sum(filter(None, map(ready_terms, stored["of"]))) or None
    return model_of(stored) if kind in _READY else None


def describe_noise(noise: Noise) -> dict[str, Any]:
    own: dict[str, Any] = {"parameters": [each._asdict() for each in noise.parameters]}
    if isinstance(noise, Normal):
        loss = "function" if isinstance(noise.form, variances.Function) else "squared"
        if isinstance(noise, Serial):
            own["serial"] = {"correlation": noise.correlation, "is_even": noise.is_even}
        return {"loss": loss, "form": noise.form.name, "sides": [*noise.sides]} | own
    if isinstance(noise, likelihoods.Likelihood):
        return {"loss": _name_of(noise, _LIKELIHOODS) or "function"} | (
            own if noise.parameters else {}
        )
    has_scale = isinstance(noise, Robust) and not noise.estimates_scale
    return {
        "loss": str(noise),
        "absolute_sigma": isinstance(noise, Gaussian) and noise.absolute,
        "has_scale": has_scale,
        "vectors": noise.vectors and [*noise.vectors],
    }


def _with_parameters(
    loss: str,
    given: Any,
    parameters: Any = None,
    form: Any = None,
    sides: Any = (),
    serial: Any = None,
    **rest: Any,
) -> Noise:
    found = Normal(_FORMS[form]) if form in _FORMS else _noise_of(loss, given, **rest)
    if serial and isinstance(found, Normal):
        found = dataclasses.replace(Serial.of(found, serial["correlation"]), **serial)
    own = tuple(Parameter(**each) for each in parameters or ())
    names = [[each.name for each in some] for some in (own, found.parameters)]
    if loss == "function" and (names[0] != names[1] or (sides and not isinstance(found, Normal))):
        raise ValueError(
            f"The loss is not the one that was fitted, whose parameters were {names[0]}."
        )
    changes: dict[str, Any] = {"sides": tuple(sides)} if sides else {}
    return dataclasses.replace(found, parameters=own, **changes)


def _noise_of(loss: str, given: Any, vectors: Any = None, **rest: bool) -> Noise:
    if vectors:
        shape, axes, offset = vectors
        found = Vectors(tuple(shape), tuple(axes), offset)
        return dataclasses.replace(noise_of(loss, **rest), vectors=found)
    if loss != "function":
        return noise_of(_LIKELIHOODS.get(loss, loss), **rest)
    if given is None:
        raise NotGivenError("The fit's likelihood has a function. Pass it to load again, as loss.")
    return loss_and_sigma(given, None, None)[0]


def describe_options(options: Options) -> dict[str, Any]:
    """An optax optimiser is stored by that name alone."""
    blocks, priors = options.blocks, options.blocks.priors
    return {
        "method": options.method if isinstance(options.method, str) else "optax",
        **{k: getattr(options, k) for k in ("cov", "max_steps", "gives_up", "history", "backend")},
        "noises": [*map(describe_noise, blocks.noises)],
        "blocks": {
            k: getattr(blocks, k)
            for k in ("reads", "is_balanced", "keeps_noise", "levels", "short")
        },
        "priors": {
            f.name: getattr(priors, f.name) for f in dataclasses.fields(priors) if f.name != "ties"
        },
    }


def options_of(stored: dict[str, Any], loss: Any, blocks: list[dict[str, Any]]) -> Options:
    """`loss` is the likelihood that was a function; or a dict by experiment or by output."""

    def loss_of(path: Any) -> Any:
        found = loss
        for key in path:
            found = dict(enumerate(found)) if type(found) in (tuple, list) else found
            found = found.get(key) if isinstance(found, dict) else found
        return found

    plain = dict(stored)
    noises = tuple(
        _with_parameters(**each, given=loss_of(block["path"]))
        for each, block in zip(plain.pop("noises"), blocks, strict=True)
    )
    plain["blocks"] = Blocks(noises, priors=Priors(**plain.pop("priors")), **plain["blocks"])
    plain["method"] = "lm" if plain["method"] == "optax" else plain["method"]
    return Options(**plain)
