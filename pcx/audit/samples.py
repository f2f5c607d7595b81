"""Every training sample with its prototype and flags, for relabelling."""

import numpy as np
import pandas as pd

from pcx.audit.findings import SHARED, Audit, rows_of_finding
from pcx.run.fit import Fit
from pcx.store.reader import RelevanceStore


def sample_table(
    store: RelevanceStore, fit: Fit, audit: Audit, false_alarm_rate: float
) -> pd.DataFrame:
    names = np.array(store.classes.names, object)
    p_values = fit.training_p_values()
    finding = np.full(len(store), "", object)
    for row in audit.findings[::-1].itertuples():  # the gravest finding has the last word
        if row.kind != SHARED:
            finding[rows_of_finding(store, row)] = row.kind
    judged = audit.samples
    suggested = names[judged["suggested"].fillna(0).to_numpy(int)]
    prototype_names, marks = fit.notes.of_samples(store.predictions, fit.prototype)
    indices, notes = pd.Series(store.indices), fit.notes
    own_marks = indices.map(notes.sample_marks)
    return pd.DataFrame(
        {
            "index": store.indices,
            **({} if store.files is None else {"file": store.files}),
            **({"target": store.numbers} if store.fingerprint.get("task") else {}),
            "label": store.labels,
            "class_name": names[store.targets],
            "predicted": names[store.predictions],
            "prototype": fit.prototype,
            "prototype_name": prototype_names,
            "mark": np.where(own_marks.isna(), marks, own_marks),
            "sample_name": [notes.sample_names.get(index, "") for index in indices],
            "new_label": [notes.new_labels.get(index, "") for index in indices],
            "p_value": p_values,
            "is_outlier": p_values <= false_alarm_rate,
            "finding": finding,
            "p_label_error": judged["p_label_error"],
            "is_label_error": judged["is_label_error"],
            "suggested": np.where(
                judged["is_label_error"] & judged["suggested"].notna(), suggested, ""
            ),
            "duplicate_of": judged["duplicate_of"],
        }
    )
