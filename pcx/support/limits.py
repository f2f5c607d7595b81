"""Sizes beyond which input is refused before any work is done."""

MAX_CLASSES = 100_000
MAX_CONCEPTS = 65_536
MAX_PIXELS = 150_000_000  # of an image file
MAX_SIDE = 8_192  # of an image after preprocessing
MAX_INPUT_VALUES = 4 * MAX_SIDE**2  # of one sample
