"""The content of a file of an earlier format, as the present one would hold it."""

from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference.losses import ROBUST
from jaxlsq.noise.blocks import Settings
from jaxlsq.noise.counts import firm_wall
from jaxlsq.problem.correlated import Correlated, decorrelated
from jaxlsq.saving.problems import CHECKED_POINTS


def migrated(content: dict[str, Any]) -> dict[str, Any]:
    return _from_first(content) if content["format"] == 1 else content


def _from_first(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one loss, its priors as rows, and the noise of experiments in their weights."""
    further, batch = dict(old["further"]), np.shape(old["estimates"]["sse"])
    problems = [part["problem"] for part in old.get("parts", [old]) if "problem" in part]
    scale = further.pop("loss_scale")
    if further["pooled_dof"] is not None:
        further["pooled_dof"] = np.broadcast_to(further["pooled_dof"], batch)
    new: dict[str, Any] = old | {
        "statistics": old["statistics"] | {"loss_scale": scale},
        "further": further | {"settings": None},
        "columns": problems[0]["labels"] if problems else [None, None],
        "free": problems[0]["free"] if problems else _free(old),
    }
    if not problems:
        return new
    experiments = old.get("experiments")
    if "parts" in old:
        new["parts"] = [part | {"problem": _problem(part["problem"])} for part in old["parts"]]
    else:
        new["problem"] = _problem(old["problem"], experiments, old["noise"]["levels"])
    options = new.get("parts", [new])[0]["problem"]["options"]
    if experiments:
        level, dof = old["noise"]["levels"], old["noise"]["noise_dof"]
        counts = (
            np.isfinite(problems[0]["data"]["y"][0, e["first"] : e["end"]]).sum()
            for e in experiments
        )
        dof = np.where(np.isinf(dof), [*counts] - np.trace(old["noise"]["shares"], 0, 1, 2), dof)
        scale = level * [
            ROBUST[e["loss"]].tuning if e["loss"] in ROBUST else 1 for e in experiments
        ]
    else:
        whole = old["shared"] or old["estimates"]
        dof, scale = (np.broadcast_to(a, batch)[..., None] for a in (whole["dof"], scale))
        with np.errstate(all="ignore"):
            level = np.sqrt(np.asarray(whole["sse"])[..., None] / dof)
    settings = _settings(options, scale, level, dof)
    new["further"]["settings"] = settings.astype(old["estimates"]["values"].dtype)
    return new


def _free(old: dict[str, Any]) -> Any:
    """Without a problem, the fitted parameters are named only if they are all that there are."""
    path, starts = old["further"]["path"], old["starts"]
    count = (
        np.shape(starts["rival_values"])[-1]
        if starts
        else np.shape(path)[-1] - 1
        if path is not None
        else 0
    )
    return old["structure"] if count in (0, len(old["names"])) else np.zeros(count)


def _settings(options: dict[str, Any], scale: Array, level: Any, dof: Any) -> Array:
    flags, ones = options["blocks"], np.ones_like(scale)
    kept = (
        [each * ones for each in (dof, level, 1)]
        if flags["is_balanced"] or flags["keeps_noise"]
        else [None] * 3
    )
    has_wall = any(noise["loss"] == "poisson" for noise in options["noises"])
    compliance = ones[..., :1] * firm_wall(scale.dtype) if has_wall else None
    level = level * ones if flags["is_balanced"] else None
    return Settings(*[scale, level, *kept, compliance]).packed()


def _problem(old: dict[str, Any], experiments: Any = None, levels: Any = None) -> dict[str, Any]:
    data, plain, check = dict(old["data"]), dict(old["options"]), dict(old["check"])
    y, whitener, rows, scale = (data.pop(k) for k in ("y", "whitener", "prior", "loss_scale"))
    loss, is_absolute, size = (
        plain.pop("loss"),
        plain.pop("absolute_sigma"),
        data["lower"].shape[-1],
    )
    noise = {
        "loss": loss,
        "absolute_sigma": is_absolute,
        "has_scale": not plain.pop("estimate_scale"),
    }
    noises, blocks = (
        [noise],
        [{"path": (), "first": 0, "end": y.shape[1], "has_sigma": old["has_sigma"]}],
    )
    data |= {"y": y, "block": None, "prior": None}
    if experiments:
        noises = [{"loss": e["loss"], "absolute_sigma": e["is_known"]} for e in experiments]
        blocks = [
            {"path": (e["name"],)} | {k: e[k] for k in ("first", "end", "has_sigma")}
            for e in experiments
        ]
        numbers = np.repeat(np.arange(len(blocks)), [e["end"] - e["first"] for e in experiments])
        data["weight"] = data["weight"] * levels[numbers]
        data["block"] = numbers.astype(y.dtype) if len(blocks) > 1 else None
    count, is_shared = plain.pop("priors"), ()
    if count:
        data["prior"] = rows.reshape(*rows.shape[:-2], -1)
        is_own = np.delete(rows[..., :-1], old["shared"], axis=-1).any(axis=-1)
        is_shared = tuple((~is_own.reshape(-1, count).any(axis=0)).tolist()) * bool(old["shared"])  # type: ignore[assignment]
    is_known = all(
        n["absolute_sigma"] if n["loss"] == "squared" else n["loss"] not in ROBUST for n in noises
    )
    flags = {
        "reads": (1.0 / len(noises),) * len(noises),
        "is_balanced": not is_known and (len(noises) > 1 or count > 0),
        "keeps_noise": bool(old["shared"]),
    }
    priors = {"size": size, "rows": count, "is_shared": is_shared} if count else {}
    options = plain | {"noises": noises, "blocks": flags, "priors": priors}
    data["settings"] = _settings(
        options, np.asarray(scale)[..., None].repeat(len(noises), -1), 1, 1
    )
    check["cost"], is_scored = (
        None,
        loss != "squared" and (isinstance(loss, list) or loss not in ROBUST),
    )
    if is_scored and len(check["fits"]):
        check["cost"] = None if experiments or loss == "poisson" else check["values"][-1, 0]
        check["values"] = check["values"][:-1]
    runs, inputs = [], []
    if whitener is not None:
        present, data["weight"] = (y[0] == y[0]).astype(y.dtype), np.diagonal(whitener)
        runs, matrix = [Correlated(0, y.shape[1], False)], whitener / data["weight"][:, None]
        inputs = [matrix * present * present[:, None], present]
        data["y"] = decorrelated(runs, inputs, y)
        check["values"] = np.where(
            present[:: len(present) // CHECKED_POINTS + 1], check["values"], 0
        )
    return old | {
        "options": options,
        "data": data,
        "check": check,
        "blocks": blocks,
        "runs": [run._asdict() for run in runs],
        "whitening": inputs,
        "bounded": [],
        "tied_priors": [],
    }
