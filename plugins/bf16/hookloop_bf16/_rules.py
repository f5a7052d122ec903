"""Which operation runs in which dtype.

A rule gets the dtype that the running module works in, and the call. Rules have to stay simple
enough for `torch.compile` to trace.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._rounding import NARROW
from ._torch_private import is_transformed

Function = Callable[..., Any]
Keywords = dict[str, Any]
Rule = Callable[[torch.dtype, Function, Any, Keywords], Any]

RULES: dict[str, Rule] = {}
"""By the function's name, which `torch.sum` and `Tensor.sum` share."""


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def floats(args: Any, kwargs: Keywords) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            if value.is_floating_point():
                found.append(value)
        elif isinstance(value, (list, tuple)):
            found += floats(value, {})
    return found


def widest(args: Any, kwargs: Keywords) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in floats(args, kwargs)) else torch.float32


def cast(dtype: torch.dtype, args: Any, kwargs: Keywords) -> tuple[list[Any], Keywords]:
    keywords = {key: value if key == "out" else _to(dtype, value) for key, value in kwargs.items()}
    return [_to(dtype, value) for value in args], keywords


def _to(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype != dtype and value.is_floating_point() else value
    if type(value) in (list, tuple):
        return type(value)([_to(dtype, item) for item in value])
    return value


def _call_in(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    args, kwargs = cast(dtype, args, kwargs)
    return func(*args, **kwargs)


def _is_mixed(operands: list[Tensor]) -> bool:
    return any(operand.dtype != operands[0].dtype for operand in operands)


@_rule(
    """linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot vdot inner addmm addbmm baddbmm addmv addr
    einsum tensordot linalg_matmul linalg_vecdot linalg_multi_dot conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d conv_tbc convolution prelu scaled_dot_product_attention
    multi_head_attention_forward lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"""
)
def _product(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """Cast mixed operands to 16 bits, so that one float32 buffer does not widen the rest of the model."""
    if _is_mixed(floats(args, kwargs)):
        return _call_in(dtype, func, args, kwargs)
    return func(*args, **kwargs)


@_rule(" ".join(name for name in dir(functional) if name.endswith("_loss")))
@_rule(" ".join(f"fft_{name}" for name in dir(torch.fft) if name.rstrip("2n").endswith("fft")))
@_rule(
    """cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div log_softmax logsumexp
    gumbel_softmax sum nansum cumsum prod cumprod logcumsumexp rand_like numpy __array__
    stft istft complex polar view_as_complex cdist pdist grid_sample affine_grid avg_pool3d quantile histc
    svd svd_lowrank pca_lowrank qr cholesky cholesky_solve inverse pinverse det logdet slogdet matrix_exp
    linalg_svd linalg_svdvals linalg_qr linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_inv
    linalg_pinv linalg_cholesky linalg_cholesky_ex linalg_det linalg_slogdet linalg_solve linalg_lstsq
    linalg_solve_triangular linalg_matrix_exp"""
)
def _precise(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """Run in float32: losses and sums, whose digits matter, and operations without a 16-bit kernel."""
    operands = floats(args, kwargs)
    if any(operand.dtype in NARROW for operand in operands) or _is_mixed(operands):
        return _call_in(widest(args, kwargs), func, args, kwargs)
    return func(*args, **kwargs)


@_rule("mean nanmean")
def _mean(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """Take a whole tensor's mean in float32, since it is a loss. One along an axis keeps its dtype."""
    if len(args) == 1 and kwargs.get("dim") is None:
        return _precise(dtype, func, args, kwargs)
    return func(*args, **kwargs)


@_rule("cat concat concatenate stack hstack vstack")
def _join(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """Join tensors in float32 where autocast would refuse their 16-bit dtype for not being its own."""
    operands = floats(args, kwargs)
    if operands and not operands[0].is_meta:  # torch raises when asked for the meta device's autocast
        device = operands[0].device.type
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != dtype:
            return _precise(dtype, func, args, kwargs)
    return func(*args, **kwargs)


@_rule("layer_norm group_norm rms_norm")
def _norm(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    operands = floats(args, kwargs)
    # On the CPU, the narrow kernel also sums the weight's gradient narrowly, and it stops growing.
    stalls = func is functional.layer_norm and operands[-1].dtype in NARROW and operands[-1].is_cpu
    if stalls or _is_mixed(operands):
        return _call_in(widest(args, kwargs), func, args, kwargs).to(operands[-1].dtype)
    return func(*args, **kwargs)


@_rule("batch_norm instance_norm")
def _running_norm(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """Cast a norm's weights to the dtype of its running statistics, which are updated in place."""
    if func not in (functional.batch_norm, functional.instance_norm):  # `torch.batch_norm` has another order
        return func(*args, **kwargs)
    features, *rest = args
    statistics = rest[0] if rest else kwargs.get("running_mean")
    wanted = widest(args, kwargs) if statistics is None else statistics.dtype
    if features.dtype not in NARROW or wanted != torch.float32:
        features = features.to(wanted)
    rest, kwargs = cast(wanted, rest, kwargs)
    return func(features, *rest, **kwargs)


@_rule("lstm gru rnn_tanh rnn_relu")
def _recurrence(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """Run an RNN in float32. A 16-bit gradient that is summed over the time steps stops growing."""
    if not (args and isinstance(inputs := args[0], Tensor) and inputs.dtype in NARROW):
        return func(*args, **kwargs)
    with torch.autocast(inputs.device.type, enabled=False):
        return _to(inputs.dtype, _call_in(torch.float32, func, args, kwargs))


@_rule("embedding")
def _embedding(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """Sum an embedding's gradient in float32. In 16 bits it stalls once a token has come 256 times."""
    if func is not functional.embedding:
        return func(*args, **kwargs)
    ids, table, *rest = args
    stalls = table.dtype in NARROW and table.is_cpu and table.requires_grad and torch.is_grad_enabled()
    # In a graph and under `vmap`, shapes may not depend on values.
    if not stalls or torch.compiler.is_compiling() or ids.is_nested or is_transformed(ids):
        return func(*args, **kwargs)
    rows, places = ids.unique(return_inverse=True)
    vectors = func(rows, table, *rest, **kwargs).float()
    return func(places, vectors, scale_grad_by_freq=kwargs.get("scale_grad_by_freq", False)).to(table.dtype)


@_rule("embedding_bag")
def _bag(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """Look up in a float32 copy of the table, unless `max_norm` writes to it or its gradient is sparse."""
    plain = func is functional.embedding_bag and not (kwargs.get("max_norm") or kwargs.get("sparse"))
    if plain and _is_learning(table := args[1]) and table.is_cpu:
        return _call_in(torch.float32, func, args, kwargs).to(table.dtype)
    return func(*args, **kwargs)


@_rule("__getitem__ index_select gather")
def _look_up(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """Treat `table[ids]` as an embedding, since relative positions use a few rows thousands of times."""
    if args and _is_learning(table := args[0]):
        given = args[1] if len(args) == 2 and isinstance(args[1], tuple) else (*args[1:], *kwargs.values())
        if any(isinstance(index, Tensor) and index.dim() for index in given):
            return func(table.float(), *args[1:], **kwargs).to(table.dtype)
    return func(*args, **kwargs)


def _is_learning(table: Any) -> bool:
    narrow = isinstance(table, nn.Parameter) and table.dtype in NARROW
    return narrow and table.requires_grad and torch.is_grad_enabled()


@_rule("arange")
def _arange(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    positions = func(*args, **kwargs)
    if positions.dtype in NARROW and "out" not in kwargs:
        return func(*args, **{**kwargs, "dtype": torch.float32})
    return positions


@_rule(
    """linspace logspace fft_fftfreq fft_rfftfreq rand hann_window hamming_window blackman_window
    bartlett_window kaiser_window"""
)
def _grid(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """Create in float32. bfloat16 cannot count past 256, and one uniform draw in 256 would be 0."""
    if (kwargs.get("dtype") or torch.get_default_dtype()) in NARROW and "out" not in kwargs:
        kwargs = {**kwargs, "dtype": torch.float32}
    return func(*args, **kwargs)


@_rule(
    """add sub subtract rsub mul multiply div divide true_divide floor_divide remainder pow reciprocal sqrt
    rsqrt exp exp2 log log2 log10 log1p sin cos __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__
    __truediv__ __rtruediv__ __rdiv__ __floordiv__ __mod__ __pow__ __rpow__"""
)
def _arithmetic(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """Give float32, not the default dtype, where integers turn into floats, as in `lengths / 4`."""
    result = func(*args, **kwargs)
    for operand in args:
        if isinstance(operand, Tensor) and operand.is_floating_point() and operand.dim():
            return result
    if isinstance(result, Tensor) and result.dtype in NARROW:
        return func(*[x.float() if isinstance(x, Tensor) else x for x in args], **kwargs)
    return result


@_rule("to type type_as")
def _convert(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """Keep integers exact in `positions.to(x.dtype)`, which was written for a float32 `x`."""
    result = func(*args, **kwargs)
    if args[0].dtype in (torch.int32, torch.int64) and isinstance(result, Tensor) and result.dtype in NARROW:
        return args[0].to(result.device, torch.float32)
    return result


@_rule("masked_fill masked_fill_ fill_ full full_like new_full where")
def _fill(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """Clamp a fill value to the tensor's range. A mask's -1e9, for example, does not fit in float16."""
    given = [x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.dtype != torch.bool]
    if (target := kwargs.get("dtype") or (given[0] if given else torch.get_default_dtype())) in NARROW:
        limit = torch.finfo(target).max
        args = [_within(limit, value) for value in args]
        kwargs = {key: _within(limit, value) for key, value in kwargs.items()}
    return func(*args, **kwargs)


def _within(limit: float, value: Any) -> Any:
    if isinstance(value, float) and limit < abs(value) < math.inf:
        return limit if value > 0 else -limit
    return value


@_rule(
    """index_put index_put_ index_add index_add_ index_copy index_copy_ scatter scatter_ scatter_add
    scatter_add_ scatter_reduce scatter_reduce_ masked_scatter masked_scatter_ lerp lerp_ addmm_ baddbmm_
    __setitem__"""
)
def _write(dtype: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """Cast the values that are written into a tensor to that tensor's dtype."""
    if not (target := args[0] if args else kwargs["input"]).is_floating_point():
        return func(*args, **kwargs)
    return _fill(dtype, func, *cast(target.dtype, args, kwargs))
