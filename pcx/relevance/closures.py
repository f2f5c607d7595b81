"""Making the functions in a copied model, such as its hooks, refer to the copy.

`copy.deepcopy` keeps a function as it is, so its variables would still lead to the original.
"""

import inspect
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor

from pcx.relevance.state import content_of


def rebind_functions(memo: dict[int, Any]) -> None:
    """Replace the functions in all that a deep copy made. `memo` has each copy by original id."""
    rebinder = _Rebinder(memo)
    for copied in [value for key, value in memo.items() if key != id(memo)]:
        if isinstance(copied, list):
            copied[:] = map(rebinder.rebound_callable, copied)
        elif not isinstance(copied, Tensor):
            entries = copied if isinstance(copied, dict) else getattr(copied, "__dict__", {})
            for name, value in list(entries.items()):
                rebound = rebinder.rebound_callable(value)
                if rebound is not value:
                    entries[name] = rebound


class _Rebinder:
    """Gives the counterpart of a value in the copy. That is the value itself if it has none."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self._copies = dict(memo)
        self._visited: list[Any] = []  # keeps their ids from being used again

    def rebound_callable(self, value: Any) -> Any:
        is_function = inspect.isroutine(value) or isinstance(value, partial)
        return self._rebound(value) if is_function else value

    def _rebound(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._visited.append(value)
            self._copies[id(value)] = value  # ends the recursion of a function that calls itself
            self._copies[id(value)] = self._rebuilt(value)
        return self._copies[id(value)]

    def _changes(self, *values: Any) -> bool:
        return any(self._rebound(value) is not value for value in values)

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, CellType) and self._changes(content_of(value)):
            return CellType(self._rebound(value.cell_contents))
        if isinstance(value, MethodType) and self._changes(value.__func__, value.__self__):
            return MethodType(self._rebound(value.__func__), self._rebound(value.__self__))
        if inspect.isbuiltin(value) and self._changes(value.__self__):  # as in `kept.append`
            return getattr(self._rebound(value.__self__), value.__name__)
        if isinstance(value, partial) and self._changes(value.func, value.args, value.keywords):
            function, args, keywords = map(self._rebound, (value.func, value.args, value.keywords))
            return partial(function, *args, **keywords)
        if type(value) in (list, tuple) and self._changes(*value):
            return type(value)(map(self._rebound, value))
        if type(value) is dict and self._changes(*value.values()):
            return {key: self._rebound(item) for key, item in value.items()}
        return value

    def _function(self, function: FunctionType) -> FunctionType:
        scope = function.__globals__
        # In a script or a notebook, the model is a global variable.
        copied_globals = {
            name: self._copies[id(scope[name])]
            for name in _names_in(function.__code__) & scope.keys()
            if self._copies.get(id(scope[name]), scope[name]) is not scope[name]
        }
        held = function.__defaults__, function.__closure__, function.__kwdefaults__
        if not copied_globals and not self._changes(*held):
            return function
        defaults, closure, keyword_defaults = map(self._rebound, held)
        if copied_globals:
            scope = scope | copied_globals
        rebound = FunctionType(function.__code__, scope, function.__name__, defaults, closure)
        rebound.__kwdefaults__ = keyword_defaults
        vars(rebound).update(vars(function))
        return rebound


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
