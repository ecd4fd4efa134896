"""CPU stand-ins for the operators that only CUDA has, or that take other types there.

`values.cpp` calls `mock::NAME` in the place of `aten::NAME`, and casts its results into CUDA's.
"""

import torch

aten = torch.ops.aten

_library = torch.library.Library("mock", "DEF")
_AS_IT_IS = torch.empty(0, device="cpu")  # in the place of a result that needs no values


def twin(results):
    """Register a function for the operator of its name. It gives that many of the first results."""

    def register(function):
        name = function.__name__
        head = str(getattr(aten, name).default._schema).removeprefix("aten::").rpartition(" -> ")[0]
        _library.define(f"{head} -> ({', '.join(['Tensor'] * results)})")
        _library.impl(name, function, "CPU")

    return register


def _wide(x):
    return x if x is None or x.dtype == torch.float64 else x.float()


def _present(results):
    return tuple(_AS_IT_IS if each is None else each for each in results)


# Convolutions


@twin(1)
def cudnn_convolution(x, weight, padding, stride, dilation, groups, *_):
    geometry = stride, padding, dilation, False, [0] * len(stride), groups
    return aten.convolution(_wide(x), _wide(weight), None, *geometry)


@twin(1)
def cudnn_convolution_transpose(x, weight, padding, output_padding, stride, dilation, groups, *_):
    geometry = stride, padding, dilation, True, output_padding, groups
    return aten.convolution(_wide(x), _wide(weight), None, *geometry)


@twin(1)
def _conv_depthwise2d(x, weight, _, bias, stride, padding, dilation):
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0, 0], x.shape[1])


# Normalisation


@twin(3)
def cudnn_batch_norm(x, *rest):
    return aten.native_batch_norm(_wide(x), *rest)


@twin(3)
def cudnn_batch_norm_backward(x, gradient, *rest):
    *weight_and_statistics, epsilon, _reserve = rest
    return aten.native_batch_norm_backward(
        _wide(gradient), _wide(x), *weight_and_statistics, True, epsilon, [True] * 3
    )


@twin(3)
def native_layer_norm(x, shape, weight, bias, epsilon):
    return aten.native_layer_norm(_wide(x), shape, _wide(weight), _wide(bias), epsilon)


@twin(3)
def native_layer_norm_backward(gradient, x, shape, mean, scale, weight, bias, wanted):
    operands = _wide(gradient), _wide(x), shape, mean, scale, _wide(weight), _wide(bias)
    return _present(aten.native_layer_norm_backward(*operands, wanted))


def _mean_over_last(x, shape):
    return x.mean(tuple(range(-len(shape), 0)), keepdim=True)


@twin(2)
def _fused_rms_norm(x, shape, weight, epsilon):
    x = _wide(x)
    scale = (_mean_over_last(x.square(), shape) + (epsilon or torch.finfo(x.dtype).eps)).rsqrt()
    return x * scale * (1 if weight is None else weight), scale


@twin(2)
def _fused_rms_norm_backward(gradient, x, shape, scale, weight, _):
    normal, weighted = x * scale, _wide(gradient) * (1 if weight is None else weight)
    of_input = scale * (weighted - normal * _mean_over_last(weighted * normal, shape))
    return of_input, (gradient * normal).sum_to_size(shape)


# Softmax and its kin. CUDA's can widen as they go, and its log-sigmoid saves no buffer.


@twin(1)
def _softmax(x, dim, widens):
    return aten._softmax(x.float() if widens else x, dim, False)


@twin(1)
def _log_softmax(x, dim, widens):
    return aten._log_softmax(x.float() if widens else x, dim, False)


@twin(1)
def _softmax_backward_data(gradient, y, dim, _):
    return aten._softmax_backward_data(gradient, y, dim, y.dtype)


@twin(1)
def _log_softmax_backward_data(gradient, y, dim, _):
    return aten._log_softmax_backward_data(gradient, y, dim, y.dtype)


@twin(1)
def log_sigmoid_backward(gradient, x, _):
    return gradient * (-_wide(x)).sigmoid()


# Counting, as the routers of experts do. Only CUDA's takes integers.


@twin(1)
def histc(x, *bins_and_range):
    return aten.histc(x.double(), *bins_and_range)


# Attention. The seed of its dropout goes to the backward pass where Philox's would.


class _Attention:
    def __init__(self, query, key, value, bias, dropout, causal, scale, seed=None):
        self.key_heads, self.scale = key.shape[1], scale or query.shape[-1] ** -0.5
        self.query, self.key, self.value = (
            x.float().repeat_interleave(query.shape[1] // x.shape[1], 1)
            for x in (query, key, value)
        )
        scores = self.query @ self.key.mT * self.scale + (0 if bias is None else bias.float())
        if causal:
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        self.weights, self.kept = scores.softmax(-1).nan_to_num(), 1
        self.seed = torch.tensor(torch.initial_seed() % 2**62, device="cpu")
        if dropout:
            seed = self.seed if seed is None else seed.view(torch.int64).flatten()[0]
            generator = torch.Generator("cpu").manual_seed(int(seed))
            draws = torch.rand(scores.shape, generator=generator, device="cpu")
            self.kept = (draws >= dropout) / (1 - dropout)

    def forward(self):
        return (self.weights * self.kept) @ self.value

    def backward(self, gradient):
        """The gradients of the query, the key, the value and the bias."""
        of_weights = gradient.float() @ self.value.mT * self.kept
        of_scores = self.weights * (of_weights - (of_weights * self.weights).sum(-1, keepdim=True))
        of_key = of_scores.mT @ self.query * self.scale
        of_value = (self.weights * self.kept).mT @ gradient.float()
        shared = (x.unflatten(1, (self.key_heads, -1)).sum(2) for x in (of_key, of_value))
        return of_scores @ self.key * self.scale, *shared, of_scores


@twin(7)
def _scaled_dot_product_flash_attention(q, k, v, dropout=0.0, causal=False, _=False, scale=None):
    attention = _Attention(q, k, v, None, dropout, causal, scale)
    return attention.forward(), *[_AS_IT_IS] * 5, attention.seed.repeat(2)


@twin(3)
def _scaled_dot_product_flash_attention_backward(gradient, q, k, v, *rest, scale=None):
    *_, dropout, causal, seed, _offset = rest
    return _Attention(q, k, v, None, dropout, causal, scale, seed).backward(gradient)[:3]


@twin(3)
def _scaled_dot_product_efficient_attention(
    q, k, v, bias, _, dropout=0.0, causal=False, scale=None
):
    attention = _Attention(q, k, v, bias, dropout, causal, scale)
    return attention.forward(), _AS_IT_IS, attention.seed


@twin(4)
def _scaled_dot_product_efficient_attention_backward(
    gradient, q, k, v, bias, _y, _lse, seed, _offset, dropout, _wanted, causal=False, scale=None
):
    return _Attention(q, k, v, bias, dropout, causal, scale, seed).backward(gradient)


@twin(7)
def _scaled_dot_product_cudnn_attention(
    q, k, v, bias, _lse, dropout=0.0, causal=False, _debug=False, scale=None
):
    attention = _Attention(q, k, v, bias, dropout, causal, scale)
    return attention.forward(), *[_AS_IT_IS] * 5, attention.seed


@twin(3)
def _scaled_dot_product_cudnn_attention_backward(gradient, q, k, v, *rest, scale=None):
    _y, _lse, seed, _offset, bias, *_, dropout, causal = rest
    return _Attention(q, k, v, bias, dropout, causal, scale, seed).backward(gradient)[:3]
