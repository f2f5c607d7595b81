"""Training data as it is without its random augmentation."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

from pcx.data.adapters import image_transform
from pcx.data.sources import Source

logger = logging.getLogger(__name__)


def plain_training_data(source: Source, preprocessing: Callable[..., Any] | None) -> Source:
    """Leave out random augmentation, which would widen the prototypes and raise the threshold."""
    if not source.is_random:
        return source
    plain = source.without_augmentation(preprocessing and image_transform(preprocessing))
    if plain is None:
        warnings.warn(
            "The training samples are randomly augmented, and pcx cannot read them without that. "
            "Too few outliers will be flagged. Pass a Dataset of the same samples with the "
            "transform that you predict with.",
            stacklevel=4,
        )
        return source
    logger.info("Reading the training samples without augmentation, by %s.", plain.transform)
    return plain
