"""How sure the model is of each prediction, from its logits."""

import torch
from torch import Tensor

_SURE = 100.0  # the log-odds of a class that has no rival


def certainty_of_logits(logits: Tensor) -> dict[str, Tensor]:
    """Three measures of the highest of each row of `(samples, classes)`."""
    if logits.shape[1] == 1:
        return certainty_of_scores(torch.full_like(logits[:, 0], _SURE))
    best, second = logits.topk(2).values.T
    rivals = logits.scatter(1, logits.argmax(1, keepdim=True), -torch.inf)
    centred = logits - logits.mean(1, keepdim=True)
    return {
        "log_odds": best - rivals.logsumexp(1),
        "lead": best - second,
        # MaxLogit-pNorm with p = 2 (Cattelan and Silva 2024)
        "normalised_logit": centred.amax(1) / centred.norm(dim=1).clamp_min(1e-30),
    }


def certainty_of_scores(scores: Tensor) -> dict[str, Tensor]:
    """The same for the targets of a task, each of whose scores is taken as its log-odds."""
    return {"log_odds": scores, "lead": scores.abs(), "normalised_logit": torch.zeros_like(scores)}
