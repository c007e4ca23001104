"""Models for PyTorch. `tracer.libraries` imports this package once the user has imported torch."""

import torch

from framefuse.tracer.libraries import Library
from framefuse.tracer.models.torch import (  # noqa: F401
    attention,
    attributes,
    autograd,
    checkpoints,
    control,
    optimisers,
    sizes,
    state,
    tensors,
)

LIBRARY = Library(
    array=torch.Tensor,
    plain_data=(torch.device,),
    singletons=(
        *(torch.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
        *map(type, (torch._C._VariableFunctions, torch.ops, torch.ops.aten)),
        *state.ENUMS,
    ),
    instance_checks=tuple(
        type(cls).__instancecheck__ for cls in (torch.nn.Parameter, torch.nn.Buffer)
    ),
    knows=tensors.knows,
    is_glue=tensors.is_glue,
    read=tensors.read,
    call=tensors.call,
    attribute=attributes.read,
    set_attribute=attributes.write,
)
