"""Errors that users can act on. Each message names the cause and the remedy."""


class PCXError(ValueError):
    """Base of every error that pcx raises on purpose."""


class ModelError(PCXError):
    """The model, or one of its layers, cannot be explained as given."""


class UnsupportedOperationError(ModelError):
    """Relevance would pass through an operation that has no rule."""


class DataError(PCXError):
    """The inputs or their labels cannot be used."""


class CorrectionError(PCXError):
    """No method removes the artifact at no cost in accuracy, or that cannot be checked."""


class StoreError(PCXError):
    """A file cannot be read or written."""


class MismatchError(StoreError):
    """Stored results were made with other weights, settings or data."""


class NotFittedError(PCXError, AttributeError):
    """A result was asked for before `fit`. As in scikit-learn, `hasattr` is then false."""
