"""Hold a public method's plain arguments to their annotations, so that a slip is named at the call."""

import functools
import inspect
import numbers
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, get_args

from extractor.errors import InputError

Class = TypeVar("Class", bound=type)

_KINDS: dict[object, tuple[str, Callable[[Any], bool]]] = {
    int: ("a whole number from 0 up", lambda n: isinstance(n, numbers.Integral) and 0 <= int(n) < 2**62),
    float: ("a number from 0 up", lambda value: isinstance(value, numbers.Real) and float(value) >= 0),
    # Ids may be integers, UUIDs and the like. The usual slip is a whole record in place of its id.
    str: ("a text or an id", lambda value: not isinstance(value, Iterable) or isinstance(value, str)),
    bool: ("True or False", lambda value: value in (True, False)),
    types.NoneType: ("None", lambda value: value is None),
}


def checked(cls: Class) -> Class:
    """Make each public method raise `InputError` for a wrong `int`, `float`, `bool` or `str` argument."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and name[0] != "_" and not inspect.iscoroutinefunction(member):
            setattr(cls, name, _checked(member))
    return cls


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(method).parameters
    allowed = {name: get_args(one.annotation) or (one.annotation,) for name, one in parameters.items()}
    plain = {
        name: [_KINDS[kind] for kind in kinds]
        for name, kinds in allowed.items()
        if isinstance(parameters[name].annotation, type | types.UnionType)
        and all(isinstance(kind, type) and kind in _KINDS for kind in kinds)
    }

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        for name, value in (*zip(parameters, args, strict=False), *kwargs.items()):
            if name in plain and not any(holds(value) for _, holds in plain[name]):
                wanted = " or ".join(words for words, _ in plain[name])
                given = repr(value) if isinstance(value, numbers.Number) else f"a {type(value).__name__}"
                raise InputError(f"{name} must be {wanted}, not {given}.")
        return method(*args, **kwargs)

    return call if plain else method
