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
MODELS_BY_CODE: dict[int, Model] = {}  # by the id of a code object that is never freed


def models(*targets: Any) -> Callable[[AnyModel], AnyModel]:
    def register(model: AnyModel) -> AnyModel:
        MODELS.update(dict.fromkeys(targets, model))
        return model

    return register


def models_code(example: Any) -> Callable[[AnyModel], AnyModel]:
    """For all closures with this one's code. The model takes the closure after the context."""

    def register(model: AnyModel) -> AnyModel:
        MODELS_BY_CODE[id(example.__code__)] = model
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
