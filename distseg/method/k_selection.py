"""The rules that choose K from a sweep."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from distseg.method.adjacency import MODULARITY
from distseg.method.clustering import Clustering
from distseg.method.validity_indices import SMALLER_IS_BETTER, compute_elbow_scores

MIN_SEPARATION = 8  # The distance between the closest two centres, in RMS radii of the widest cluster.
MIN_CLASS_FRACTION = 0.01  # The fraction of the points that a substantial class holds.
MARRIOTT = "marriott"

type Sweep = Mapping[int, Clustering]


class KSelection(NamedTuple):
    k: int
    rule: str
    reason: str


class _IndexCurve:
    """An index over K, mirrored where larger is better."""

    def __init__(self, sweep: Sweep, index: str) -> None:
        sign = 1 if index in SMALLER_IS_BETTER else -1
        scores = {k: sign * clustering.scores[index] for k, clustering in sweep.items()}
        self.values = {k: math.inf if math.isnan(value) else value for k, value in scores.items()}
        name = "validity" if index == "ray-turi" else f"{index} score"
        self.best_score_reason = f"it has the {'smallest' if sign > 0 else 'largest'} {name}"
        self.peak_name = f"local {'maximum' if sign > 0 else 'minimum'}"

    def rank_ks(self, k_min: int) -> list[int]:
        return sorted((k for k in self.values if k >= k_min), key=self.values.__getitem__)

    def find_first_peak(self) -> int | None:
        values = self.values
        return next((k for k in list(values)[1:-1] if values[k - 1] < values[k] > values[k + 1]), None)


def select_k(sweep: Sweep, index: str, rule: str, k_min: int) -> KSelection:
    """Apply `rule` to a sweep that holds a K of at least `k_min`, or only K = 1."""
    if list(sweep) == [1]:
        return KSelection(1, "global", "all valid pixels are equal")
    if rule == "adjacency":
        reason = f"merging neighbouring classes of K = {max(sweep)} gives the largest modularity there"
        return KSelection(rank_candidates(sweep, MODULARITY, rule, k_min)[0], rule, reason)
    curve = _IndexCurve(sweep, index)
    peak = curve.find_first_peak()
    peak_clause = (
        f" after the first {curve.peak_name}, at K = {peak}" if peak else f", and the curve has no {curve.peak_name}"
    )
    modified = KSelection(
        rank_candidates(sweep, index, "modified", k_min)[0], "modified", curve.best_score_reason + peak_clause
    )
    if rule == "modified":
        return modified
    best = sweep[curve.rank_ks(k_min)[0]]
    if rule == "global" or index == "elbow":
        return KSelection(best.k, "global", curve.best_score_reason)
    if best.intra == 0:
        return KSelection(best.k, "global", "every class is a single value")
    # Label order needs the class means, which derived features have only after K is chosen.
    radii = np.sqrt(best.errors / best.sizes)
    is_separated = math.sqrt(best.inter) >= MIN_SEPARATION * radii.max()
    is_substantial = (best.sizes >= MIN_CLASS_FRACTION * best.sizes.sum()) & (radii > 0)
    if is_separated and is_substantial.sum() >= 2:
        return KSelection(best.k, "global", f"{curve.best_score_reason}, and its classes are real and separate")
    if best.fitted.shape[1] > 1:
        return modified
    reason = "with one band and no separate classes, it has the smallest K^2 * SSE up to the error curve's elbow"
    return KSelection(rank_candidates(sweep, index, MARRIOTT, k_min)[0], MARRIOTT, reason)


def compute_marriott_scores(sweep: Sweep) -> dict[int, float]:
    """Return Marriott's (1971) criterion for one band. Cutting a uniform distribution gives one value for every K."""
    return {k: k**2 * clustering.sse for k, clustering in sweep.items()}


def rank_candidates(sweep: Sweep, index: str, rule: str, k_min: int) -> list[int]:
    """Return the Ks that `rule` may choose, best first."""
    if rule == MARRIOTT:
        # Beyond the elbow, the criterion also falls where K approaches the number of distinct values.
        elbow_k = rank_candidates(sweep, index, "elbow", k_min)[0]
        return sorted((k for k in sweep if k_min <= k <= elbow_k), key=compute_marriott_scores(sweep).__getitem__)
    if rule == "elbow":
        elbow_scores = dict(
            zip(sweep, compute_elbow_scores([clustering.intra for clustering in sweep.values()]), strict=True)
        )
        return sorted((k for k in sweep if k >= k_min), key=lambda k: -elbow_scores[k])
    curve = _IndexCurve(sweep, index)
    peak = rule == "modified" and curve.find_first_peak()
    return curve.rank_ks(max(k_min, peak + 1) if peak else k_min)
