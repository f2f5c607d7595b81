"""False alarms, OOD detection, p_error and drift, on each case of one half of the suite.

Trained networks and their passes are kept in the cache, so a second run takes minutes.
"""

import warnings

import numpy as np
import pandas as pd
import torch
from common import arguments
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score
from suite import cases, data

import pcx
from pcx.evaluation import aurc
from pcx.evaluation.metrics import resampled
from pcx.prototypes.scores.catalogue import score_of

HALVES = {"development": cases.DEVELOPMENT, "confirmation": cases.CONFIRMATION}
PEERS = ["MSP", "Energy", "Mahalanobis", "Mahalanobis++", "RMDS++", "SCALE"]
PEERS += ["KNN", "ViM", "NNGuide", "fDBD", "NCI"]  # pytorch-ood's
DRIFT_SAMPLES, DRIFT_DRAWS = 200, 40


class Measured:
    """One case, with a stored pass over each of its sets."""

    def __init__(self, case, root, folder):
        self.data, model = case.built(root, folder / "weights.pt")
        self.model, self.folder = pcx.ConceptModel(model, progress=False), folder
        x = self.data.new_x
        training = self.stored("train", (self.data.x, self.data.y), "label")
        self.run = pcx.PCX(self.model).fit(training)
        # The first half of the new samples may be calibrated on; the second is always tested on.
        half = len(x) // 2
        self.sets = {
            "held out": self.stored("held out", (x[:half], self.data.new_y[:half])),
            "test": self.stored("test", x[half:]),
            "near": self.stored("near", self.data.near),
            "far": self.stored("far", self.data.far),
            "corrupted": self.stored("corrupted", data.corrupted(x[half:][: half // 4])),
        }
        self.truth = self.data.new_y[half:].numpy()
        self.calibrated = pcx.PCX(self.model).fit(training).calibrate(self.sets["held out"])
        self.results = {name: self.run.predict(store) for name, store in self.sets.items()}
        self.peers = dict(self.peer_scores(training))

    def stored(self, name, samples, target="prediction"):
        path = self.folder / f"{name}.h5"
        return pcx.extract(self.model, samples, path=path, target=target, keep_outputs=True)

    def peer_scores(self, training):
        for name in PEERS:
            peer = score_of(name)
            peer.fit(training.rows())
            found = {key: peer.score(store.rows()) for key, store in self.sets.items()}
            yield name, {key: np.nan_to_num(values, nan=1e30) for key, values in found.items()}

    def false_alarms(self):
        flagged = np.r_[self.results["held out"].is_outlier, self.results["test"].is_outlier]
        interval = binomtest(int(flagged.sum()), len(flagged)).proportion_ci()
        by_hand = self.calibrated.predict(self.sets["test"]).is_outlier
        return {
            "accuracy": 100 * np.mean(self.results["test"].label == self.truth),
            "trust": self.run.score_.trust[0],
            "false alarms": 100 * flagged.mean(),
            "+-": 50 * (interval.high - interval.low),
            "false alarms, calibrated": 100 * by_hand.mean(),
        }

    def caught(self):
        def share(run):
            flags = [run.predict(self.sets[name]).is_outlier for name in ("near", "far")]
            return np.concatenate(flags).mean()

        absurd = {
            name: 100 * self.run.predict(self.stored(name, x)).is_outlier.mean()
            for name, x in data.absurd(self.data).items()
        }
        return {"caught, of calibrated": 100 * share(self.run) / share(self.calibrated), **absurd}

    def ood_errors(self):
        """100 minus AUROC, over the near and the far set. Every score meets the same resamples."""

        def errors(scores):
            ordinary = np.r_[scores["held out"], scores["test"]]
            return 100 - resampled(ordinary, [scores["near"], scores["far"]], 200)[:, :, 0]

        ours = errors({name: result.outlier_score for name, result in self.results.items()})
        theirs = {name: errors(scores) for name, scores in self.peers.items()}
        by_hand = {name: self.calibrated.predict(store) for name, store in self.sets.items()}
        calibrated = errors({name: result.outlier_score for name, result in by_hand.items()})
        best = min(theirs, key=lambda name: theirs[name][:, 0].mean())
        return {
            "near error": ours[0, 0],
            "far error": ours[1, 0],
            "best peer": best,
            "its near error": theirs[best][0, 0],
            "its far error": theirs[best][1, 0],
            "error ratio": ours[:, 0].mean() / theirs[best][:, 0].mean(),
            "error ratio, calibrated": calibrated[:, 0].mean() / theirs[best][:, 0].mean(),
            "clearly worse": np.quantile((ours - theirs[best]).mean(0)[1:], 0.025) > 0,
        }

    def p_error(self):
        is_wrong = self.results["test"].label != self.truth
        norm = self.best_norm()
        baselines = {name: dict(scores) for name, scores in self.peers.items()}
        baselines["pNorm"] = {k: pnorm(s.outputs("logits"), norm) for k, s in self.sets.items()}
        best_auroc = max(auroc(is_wrong, baselines[name]["test"]) for name in ("MSP", "pNorm"))
        least_excess = min(map(self.mixed_excess_aurc, baselines.values()))
        table = {}
        for suffix, run in (("", self.run), (", calibrated", self.calibrated)):
            p_error = {name: run.predict(store).p_error for name, store in self.sets.items()}
            table[f"AUROC gain{suffix}"] = auroc(is_wrong, p_error["test"]) - best_auroc
            table[f"mean p_error off{suffix}"] = 100 * (p_error["test"].mean() - is_wrong.mean())
            table[f"excess AURC ratio{suffix}"] = self.mixed_excess_aurc(p_error) / least_excess
        return table

    def best_norm(self):
        """The peer's best way of use: p is chosen on held-out samples."""
        store = self.sets["held out"]
        logits, is_wrong = store.outputs("logits"), store.labels != store.predictions
        return min(range(1, 9), key=lambda norm: aurc(pnorm(logits, norm), is_wrong))

    def mixed_excess_aurc(self, scores):
        """Test samples, a quarter as many corrupted ones, and a quarter as many foreign ones."""
        count, corrupted = len(self.truth) // 8, self.results["corrupted"].label
        foreign = [scores[name][:: max(1, len(scores[name]) // count)] for name in ("near", "far")]
        mixed = np.concatenate([scores["test"], scores["corrupted"], *foreign])
        is_wrong = np.ones(len(mixed), bool)
        known = np.r_[self.results["test"].label, corrupted]
        is_wrong[: len(known)] = known != np.r_[self.truth, self.truth[: len(corrupted)]]
        return aurc(mixed, is_wrong, excess=True)

    def drift(self):
        rng = np.random.default_rng(0)

        def verdicts(results):
            """The share of draws of 200, without replacement, that are said to have drifted."""
            ends = np.cumsum([0, *map(len, results)])
            found = []
            for _ in range(DRIFT_DRAWS):
                drawn = np.zeros(ends[-1], bool)
                drawn[rng.permutation(ends[-1])[:DRIFT_SAMPLES]] = True
                log = [
                    each[drawn[a:b]] for each, a, b in zip(results, ends, ends[1:], strict=False)
                ]
                found.append(self.run.drift(log).has_drifted)
            return 100 * np.mean(found)

        table = {"false drift": verdicts([self.results["held out"], self.results["test"]])}
        x = self.data.new_x[: DRIFT_SAMPLES + 40]
        if x.ndim == 4:
            for name, change in (("blurred", data.blurred), ("darkened", data.darkened)):
                table[name] = verdicts([self.run.predict(self.stored(name, change(x)))])
        return table


def pnorm(logits, norm):
    """Minus MaxLogit-pNorm. With two classes that is constant, and the softmax stands in."""
    if logits.shape[1] == 2:
        return -softmax(logits.astype(float), axis=1).max(1)
    centred = logits - logits.mean(1, keepdims=True)
    return -centred.max(1) / np.linalg.norm(centred, norm, axis=1)


def auroc(is_wrong, scores):
    return 100 * roc_auc_score(is_wrong, scores) if is_wrong.any() else np.nan


if __name__ == "__main__":
    options = arguments(__doc__, half="confirmation", only="")
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    rows = {}
    for name, case in HALVES[options.half].items():
        if options.only in name:
            each = Measured(case, options.data, options.cache / "verdicts" / name)
            parts = each.false_alarms, each.caught, each.ood_errors, each.p_error, each.drift
            rows[name] = {key: value for part in parts for key, value in part().items()}
            print(f"{name}: {rows[name]['false alarms']:.1f} % false alarms", flush=True)
    table = pd.DataFrame.from_dict(rows, orient="index")
    print(table.round(2).to_string())
    print(table.select_dtypes("number").agg(["min", "mean", "max"]).T.round(2).to_string())
