"""Images with boxes or masks, as detectors and segmenters are judged by."""

from pcx.data.annotated.attaching import with_annotations
from pcx.data.annotated.frames import in_own_pixels

__all__ = ["in_own_pixels", "with_annotations"]
