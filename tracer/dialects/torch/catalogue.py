"""Which of torch's callables are operations on tensors, and what a trial cannot tell about them."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They reach beyond the values of their operands: Python callbacks, storage, the autograd engine.
_NOT_OPERATIONS = _names(
    """
    backward register_hook register_post_accumulate_grad_hook retain_grad apply_ map_ map2_ set_
    data_ptr const_data_ptr storage untyped_storage storage_type share_memory_ is_shared pin_memory
    is_pinned record_stream resize_ resize_as_ as_subclass module_load is_set_to from_file
    frombuffer from_dlpack as_strided as_strided_ as_strided_copy as_strided_scatter
    """
)
# How the names begin of the private ones that torch's own Python, or its users, call.
_PRIVATE_OPERATIONS = tuple(
    """
    _foreach_ _fused_ _scaled_ _grouped_ _weight_ _int_mm _transformer_encoder_layer_fwd
    _native_multi_head_attention _is_all_true _is_any_true _standard_gamma _sample_dirichlet
    __reversed__
    """.split()
)
# The shape of the result follows from values, which they read without saying so.
READS_VALUES = _names("tensor_split")
# They take an array of NumPy's as data.
CONVERTS_ARRAYS = _names("from_numpy tensor as_tensor asarray new_tensor Tensor")
# They read values only to check them.
CHECKS_VALUES = _names(
    "cross_entropy nll_loss gaussian_nll_loss multinomial normal fill_ masked_fill masked_fill_"
)
# The rank or the number of the results follows from sizes.
NEEDS_SIZES = _names(
    "squeeze squeeze_ unbind chunk split unsafe_chunk unsafe_split tensor_split hsplit vsplit"
    " dsplit tolist flatten tensordot"
)
# A float decides the shape of the result, whether it is a copy, or which kernel lays it out.
NEEDS_FLOATS = _names(
    """
    arange range interpolate upsample upsample_nearest upsample_bilinear fractional_max_pool2d
    fractional_max_pool3d dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout
    scaled_dot_product_attention
    """
)
# Each length of a new result is a constant or a length of an operand, and its ints are lengths.
SHAPED_BY_ARGUMENTS = _names(
    """
    empty zeros ones full rand randn randint randperm eye linspace new_empty new_zeros new_ones
    new_full tensor scalar_tensor
    """
)
# The same, as long as no int among its operands varies.
SHAPED_BY_OPERANDS = _names(
    """
    matmul mm bmm mv dot addmm baddbmm addmv addr outer linear bilinear einsum tensordot cdist
    scaled_dot_product_attention multi_head_attention_forward _native_multi_head_attention
    _transformer_encoder_layer_fwd lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell embedding one_hot cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss
    huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits cosine_similarity
    normalize batch_norm group_norm instance_norm layer_norm rms_norm softmax log_softmax prelu
    dropout dropout1d dropout2d dropout3d bernoulli multinomial sort argsort topk cumsum cumprod
    cummax cummin logcumsumexp logsumexp argmax argmin max min median prod norm vector_norm
    var_mean std_mean count_nonzero gather index_select scatter scatter_add scatter_reduce
    index_add index_put index_fill index_copy take_along_dim masked_fill roll flip tril triu where
    searchsorted bucketize rand_like randn_like randint_like empty_like zeros_like ones_like
    full_like clone to type cpu cuda solve inv cholesky det __reversed__
    """
)
# They keep the first axis, and slide over this many at the end.
SLIDING_AXES = {
    f"{name}{count}d": count
    for name in "conv conv_transpose max_pool avg_pool adaptive_avg_pool adaptive_max_pool".split()
    for count in (1, 2, 3)
}
# Their kernels update running statistics without counting that as a write.
KEEPS_STATISTICS = _names("batch_norm native_batch_norm instance_norm")
# Attributes that are computed as a call would be.
PROPERTIES = _names("T mT H mH real imag data is_leaf")
# Classes whose calls are operations. They stay classes to the rest of the tracer.
CONSTRUCTORS = (
    torch.Tensor,
    torch.autograd.Variable,
    *(getattr(torch, f"{name}Tensor") for name in "Bool Byte Int Long Half Float Double".split()),
)

_PYTHON_MODULES = {
    "torch.functional": "torch",
    "torch._tensor": "Tensor",
    "torch.nn.functional": "functional",
}
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.library.CustomOpDef)
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


@functools.cache
def _native_operations() -> dict[Any, str]:
    spaces = {
        "torch": torch._C._VariableFunctions,
        "Tensor": torch._C.TensorBase,
        "functional": torch._C._nn,
        "linalg": torch._C._linalg,
        "fft": torch._C._fft,
        "special": torch._C._special,
    }
    found = {}
    for prefix, space in spaces.items():
        for name in filter(_is_operation, dir(space)):
            # `torch` holds other function objects than its private namespace does.
            for owner in (space, torch) if prefix == "torch" else (space,):
                target = vars(torch).get(name) if owner is torch else getattr(owner, name)
                if type(target) in _NATIVE:
                    found[target] = f"{prefix}.{name.removeprefix(f'{prefix}_')}"
    return found


def _is_operation(name: str) -> bool:
    return name.startswith(_PRIVATE_OPERATIONS) if name[0] == "_" else name not in _NOT_OPERATIONS


def qualified_name(target: Any) -> str | None:
    """Such as "Tensor.sum", "functional.gelu" or "ops.mm"; None if it is not an operation."""
    if type(target) in _NATIVE:
        return _native_operations().get(target)
    if type(target) is types.FunctionType:
        prefix = _PYTHON_MODULES.get(target.__module__)
        is_torchs = str(target.__globals__.get("__name__")).startswith("torch.")
        is_helper = target.__name__.startswith(("has_torch_", "handle_torch_"))
        if prefix and is_torchs and _is_operation(target.__name__) and not is_helper:
            return f"{prefix}.{target.__name__}"
    elif issubclass(type(target), _OPERATORS):
        name = getattr(target, "_name", "") if callable(target) else ""
        name = target.__name__.partition(".")[0] if hasattr(target, "__name__") else name
        return f"ops.{name}" if name not in _NOT_OPERATIONS else None
    return None
