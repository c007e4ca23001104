"""The table from each callable to its model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from framefuse.tracer.state import Frame
from framefuse.tracer.variables import Variable

Outcome = Variable | Frame
Model = Callable[..., Outcome]
AnyModel = TypeVar("AnyModel", bound=Model)

MODELS: dict[Any, Model] = {}
MODELS_BY_NAME: dict[str, Model] = {}


def models(*targets: Any) -> Callable[[AnyModel], AnyModel]:
    def register(model: AnyModel) -> AnyModel:
        MODELS.update(dict.fromkeys(targets, model))
        return model

    return register


def models_named(*names: str) -> Callable[[AnyModel], AnyModel]:
    """For the functions defined under these names, in modules that need not be imported.

    The model takes the function, which may be a closure, after the context.
    """

    def register(model: AnyModel) -> AnyModel:
        MODELS_BY_NAME.update(dict.fromkeys(names, model))
        return model

    return register


def models_each(*targets: Any) -> Callable[[AnyModel], AnyModel]:
    """As `models`, for a model that takes the target after the context."""

    def register(model: AnyModel) -> AnyModel:
        for target in targets:
            MODELS[target] = _told(model, target)
        return model

    return register


def _told(model: Model, target: Any) -> Model:
    return lambda cx, /, *args, **kwargs: model(cx, target, *args, **kwargs)


def methods(classes: Any, names: str) -> list[Any]:
    """The methods of these names that each class has."""
    classes = classes if isinstance(classes, tuple) else (classes,)
    return [getattr(cls, name) for cls in classes for name in names.split() if hasattr(cls, name)]
