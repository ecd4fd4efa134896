"""The expressions from which networks are made.

A layer maps `{x}`, and perhaps an earlier activation `{y}`, to a tensor of their shape: batch,
length and `{c}` columns. `{m}` is the module or weight that follows the `|`. `{ids}` holds an index
under 8 for each token, `{mask}` a flag, and `{number}` is a float that changes between steps.
"""


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


_METHODS = """
    abs asinh atan cos erf erfc neg relu sigmoid sin sinc square tanh clone contiguous
"""
_FUNCTIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu
    silu softplus softshrink softsign tanhshrink
"""
_OF_FRACTIONS = "acos asin atanh cosh erfinv exp exp2 expm1 log1p sinh tan"
_OF_POSITIVES = "digamma lgamma log log10 log2 reciprocal rsqrt sqrt"

ELEMENTWISE = [
    *(f"{{x}}.{name}()" for name in _METHODS.split()),
    *(f"F.{name}({{x}})" for name in _FUNCTIONS.split()),
    *(f"(0.9 * {{x}}.tanh()).{name}()" for name in _OF_FRACTIONS.split()),
    *(f"({{x}}.square() + 1).{name}()" for name in _OF_POSITIVES.split()),
    *_lines("""
    {x} + {y}
    torch.add({x}, {y}, alpha=0.5)
    {x} - 0.5 * {y}
    1 - {x}
    {x} * {y}.sigmoid()
    {x} / ({y}.abs() + 1)
    {x} * {number}
    {x} / {x}.shape[1] ** 0.5 + {y}
    {x} + torch.div({y}, 0.37, rounding_mode="floor") / 9
    {x}.clamp(-0.7, 0.9)
    {x}.clamp(min={y} - 1)
    torch.maximum({x}, {y} - 0.3)
    torch.minimum({x}, {y} + 0.3)
    torch.where({x} > 0.1, {x}, 0.3 * {y})
    torch.where({mask}[..., None], {x}, 0.25)
    {x}.masked_fill({mask}[..., None], -0.5)
    {x}.lerp({y}, 0.3)
    {x}.addcmul({x}.cos(), {y}, value=0.5)
    {x}.addcdiv({y}, {x}.square() + 1)
    torch.atan2({x}, {y}.square() + 1)
    torch.hypot({x}, {y}.square() + 1)
    torch.logaddexp({x}, {y})
    torch.xlogy({x}, {y}.square() + 2)
    {x}.sigmoid().logit(1e-3)
    {x}.sigmoid() ** {y}.sigmoid()
    {x}.tanh() ** 3
    {x}.remainder(1.7)
    {x}.nan_to_num()
    F.threshold({x}.relu(), 0.5, 0.0)
    F.threshold({x}, -0.2, 0.1)
    F.gelu({x}, approximate="tanh")
    F.softplus({x}, 2, 1)
    {x} + {y}.detach().sin()
    {x} * ({y} > 0.1)
    {x} + torch.full_like({y}, 0.5) * torch.ones_like({x})
    {x} * {m} | vector({c})
    {x} + {m} | vector(1, 1, {c})
    {x} * {m} | vector()
    {m}({x}) | nn.PReLU()
    Clip.apply({x})
    Penalize.apply({x})
    Round.apply({x})
    """),
]

IN_PLACE = _lines("""
    ({x} * 2).relu_()
    ({x} + 1).sigmoid_()
    ({x} * 0.5).add_({y})
    ({x} + 0).mul_({y}.cos())
    ({x} * 1).clamp_(-1, 1)
    ({x} * 1).masked_fill_({mask}[..., None], 0)
    F.leaky_relu({x} * 1, 0.2, inplace=True)
    F.silu({x} * 1, inplace=True)
    assigned({x}, (..., slice(0, 4)), {y}[..., 4:8] * 2)
    assigned({x}, (slice(None), 0), 0.5)
    assigned({x}, 0, {y}[-1])
    edited({x}, lambda z: z[..., ::2].mul_(0.5))
    edited({x}, lambda z: z.mT[:, 1].zero_())
    edited({x}, lambda z: z[:, 1:].add_({y}[:, :-1]))
    edited({x}, lambda z: z.detach().mul_(0.5))
    edited({x}, lambda z: z.copy_({y}[:1]).add_({x}))
    edited({x}, lambda z: z.scatter_add_(2, {ids}[..., None], {y}[..., :1]))
    noted({m}, {x}) | nn.Buffer(torch.zeros({c}))
""")

RANDOM = _lines("""
    F.dropout({x}, 0.3)
    F.dropout({x} * 1, 0.2, inplace=True)
    F.dropout1d({x}, 0.2)
    F.alpha_dropout({x}, 0.2, True)
    torch.native_dropout({x}, 0.25, True)[0]
    F.rrelu({x}, training=True)
    {x} + 0.1 * torch.randn_like({x})
    {x} * torch.rand({x}.shape[0], 1, 1)
    {x} * torch.bernoulli({y}.detach().sigmoid())
    {x} * torch.empty_like({x}).uniform_(0.5, 1)
    {x}[:, torch.randperm({x}.shape[1])]
    F.gumbel_softmax({x})
    jitter({x})
""")

ALONG_DIMENSIONS = [
    *(
        text.replace("DIM", str(dim))
        for dim in (0, 1, -1, -1)
        for text in _lines("""
        {x}.softmax(DIM) + {y}
        {x}.log_softmax(DIM) / 4
        {x} - {y}.logsumexp(DIM, keepdim=True) / 4
        {x} - 0.5 * {y}.mean(DIM, keepdim=True)
        {x} + {y}.sum(DIM).unsqueeze(DIM) / 30
        {x} - 0.5 * {x}.amax(DIM, keepdim=True)
        ({x} - {x}.amax(DIM, keepdim=True).detach()).exp()
        {x} + {y}.min(DIM, keepdim=True).values / 2
        {x} / ({y}.var(DIM, correction=0, keepdim=True) + 1)
        {x} / ({x}.norm(dim=DIM, keepdim=True) + 1)
        {x}.cumsum(DIM) / 8
        {x}.flip(DIM)
        {x}.roll(1, DIM)
        {x}.sort(dim=DIM, stable=True).values
        {x} + {y}.select(DIM, 0).unsqueeze(DIM)
        torch.cat([{x}, {y}], DIM).narrow(DIM, 1, {x}.shape[DIM])
        """)
    ),
    *_lines("""
    {x} - {y}.mean()
    {x} / ({y}.std() + 1)
    {x} * {y}.sigmoid().mean((0, 2), keepdim=True)
    {x} + {y}.topk(3).values.sum(-1, keepdim=True) / 3
    {x} + {y}[..., :3].cos().prod(-1, keepdim=True)
    {x} + {y}[..., :4].cos().cumprod(-1)[..., -1:]
    {x}.logcumsumexp(-1)
    {x}.cummax(1).values
    F.normalize({x} + 0.1, dim=-1)
    F.glu(torch.cat([{x}, {y}], -1))
    {x} * F.cosine_similarity({x} + 0.1, {y} + 0.2, -1)[..., None]
    torch.stack([{x}, {y}]).logsumexp(0)
    torch.stack([{x}, {y}], -1).mean(-1)
    {m}({x}) | nn.LayerNorm({c})
    {m}({x}) | nn.RMSNorm({c}, 1e-5)
    F.layer_norm({x}, {x}.shape[1:])
    {m}({x}.mT).mT | nn.BatchNorm1d({c})
    {m}({x}.flatten(0, 1)).view({x}.shape) | nn.BatchNorm1d({c})
    {m}({x}.mT).mT | nn.GroupNorm(2, {c})
    {m}({x}.mT).mT | nn.InstanceNorm1d({c}, affine=True)
    """),
]

INDEXING = _lines("""
    {x}.unflatten(-1, (2, -1)).mT.flatten(2)
    {x}.transpose(0, 1).contiguous().transpose(0, 1)
    {x}.mT.reshape({x}.shape)
    torch.cat([{x}.chunk(2, -1)[1], -{y}.chunk(2, -1)[0]], -1)
    {x}[..., ::2].repeat(1, 1, 2)
    {x}[..., 1::2].repeat_interleave(2, -1)
    {x}[:1].expand_as({x}) + {y}
    F.pad({x}[:, :-1], (0, 0, 1, 0))
    F.pad({x}, (1, 1), "reflect")[..., 2:]
    {x}.tril(2) + {y}.triu(3)
    {x} + {x}.diagonal(0, 1, 2).mean()
    {x} + {y}.unfold(-1, 4, 4).sum((-1, -2))[..., None] / 30
    {x} + {y}.gather(2, {ids}[..., None])
    {x} + {y}.gather(2, {ids}[:1, :, None])
    {x} + {y}.gather(2, {ids}[:1, :1, None])
    {x}.scatter(2, {ids}[..., None], 0.5)
    {x}.scatter(2, {ids}[..., None], {y}[..., :1])
    {x}.scatter_add(2, {ids}[:1, :, None], {y}[:1, :, :1])
    {x}.scatter_reduce(2, {ids}[..., None], {y}[..., :1] + 0.1, "amax")
    {x}.index_select(1, {ids}[0] % 2) + {y}
    {x}.index_add(1, {ids}[0] % 2, {y} / 8)
    {x}.index_fill(2, {ids}[0, :2], 0.5)
    {x}[:, {ids}[0] % 2] + {y}
    {x} + F.one_hot({ids}, {c})
    {x} + torch.arange({x}.shape[1])[:, None].double().sin()
    {x} + torch.tensor([0.5, -0.5]).repeat({c} // 2)
    {x} + {m}({ids}) | nn.Embedding(8, {c}, padding_idx=0)
    {x} + {m}({ids}) | nn.Embedding(8, {c}, scale_grad_by_freq=True)
""")

PRODUCTS = _lines("""
    {m}({x}) | nn.Linear({c}, {c})
    {m}({x}) | nn.Linear({c}, {c}, bias=False)
    {m}({x}) | nn.Linear({c}, {c}).requires_grad_(False)
    {m}({x}) * {m}({y}).tanh() | nn.Linear({c}, {c})
    {x} @ {m}.T.tanh() / 4 | vector({c}, {c})
    torch.einsum("btc,cd->btd", {x}, {m}) / 4 | vector({c}, {c})
    {x} + ({y} @ {m})[..., None] / 4 | vector({c})
    ({x} @ {y}.mT / {c}).softmax(-1) @ {y}
    {x} @ ({x}.mT @ {y} / 99).tanh() / 4
    torch.baddbmm({x}, ({x} @ {y}.mT).tanh(), {y}, beta=0.5, alpha=0.1)
    F.scaled_dot_product_attention({x}[:, None], {y}[:, None], {x}[:, None], is_causal=True)[:, 0]
    F.scaled_dot_product_attention({x}, {y}, {y}, dropout_p=0.1)
    {m}({x}, {y}, {y})[0] | nn.MultiheadAttention({c}, 2, batch_first=True)
    {m}({x}.mT).mT | nn.Conv1d({c}, {c}, 3, padding=1, groups=2)
    {m}({x}.mT).mT | nn.ConvTranspose1d({c}, {c}, 1)
    {m}({x}[:, None]).mean(1) | nn.Conv2d(1, 3, 3, padding=1)
    F.max_pool2d({x}[:, None], 3, 1, 1)[:, 0]
    F.avg_pool1d({x}, 3, 1, 1)
    F.interpolate(F.adaptive_avg_pool1d({x}, 4), {c}, mode="linear")
    F.interpolate(F.max_pool1d({x}, 2), scale_factor=2.0)
    checkpoint(lambda z: {m}(z).tanh(), {x}, use_reentrant=False) | nn.Linear({c}, {c})
    checkpoint(lambda z: F.dropout(z.sin(), 0.2) * {y}, {x}, use_reentrant=False)
""")

LAYERS = ELEMENTWISE, ELEMENTWISE, IN_PLACE, RANDOM, ALONG_DIMENSIONS, INDEXING, PRODUCTS
"""One of these lists is drawn, and then one of its layers."""

# Here `{x}` is the logits, and `{y}` those of a frozen head.
LOSSES = _lines("""
    F.cross_entropy({x}.flatten(0, 1), {ids}.flatten())
    F.cross_entropy({x}.flatten(0, 1), {ids}.flatten(), ignore_index=3, reduction="sum")
    F.cross_entropy({x}.flatten(0, 1), {ids}.flatten(), label_smoothing=0.1)
    F.cross_entropy({x}.flatten(0, 1), {ids}.flatten(), {m}) | nn.Buffer(torch.rand({c}) + 1)
    F.cross_entropy({x}.flatten(0, 1), {y}.flatten(0, 1).softmax(-1))
    F.cross_entropy({x}[:, :-1].reshape(-1, {c}), {ids}[:, 1:].reshape(-1))
    F.cross_entropy({x}.mT, {ids}, ignore_index=0)
    (F.cross_entropy({x}[:, :-1].mT, {ids}[:, 1:], reduction="none") * {mask}[:, 1:]).sum()
    F.nll_loss({x}.log_softmax(-1).flatten(0, 1), {ids}.flatten()) * {number}
    (chosen(({x}[:, :-1] / 0.7).log_softmax(-1), {ids}[:, 1:]) * {mask}[:, 1:]).sum()
    ({x}.logsumexp(-1) - chosen({x}, {ids})).mean() + {x}.logsumexp(-1).square().mean()
    chosen({x}.log_softmax(-1), {ids}[:, 1:]).mean()
    {x}.flatten(0, 1).log_softmax(-1)[torch.arange({ids}.numel()), {ids}.flatten() - 2].mean()
    -F.logsigmoid(0.1 * chosen({x}.log_softmax(-1), {ids}).sum(-1).cumsum(0)).mean()
    chosen({x}.log_softmax(-1) - {y}.log_softmax(-1), {ids}).exp().clamp(0, 2).mean()
    (chosen({x}, {ids}) - torch.stack([row.logsumexp(-1) for row in {x}])).mean()
    {x}[:, :-2].logsumexp(-1).mean() - {x}[:, 2:].softmax(-1).square().sum() + {x}[:1].mean()
    F.kl_div({x}.log_softmax(-1), {y}.softmax(-1), reduction="batchmean")
    F.kl_div({y}[:, 1:].log_softmax(-1), {x}[:, 1:].log_softmax(-1), None, None, "sum", True)
    -({x}.softmax(-1) * {x}.log_softmax(-1)).sum(-1).mean()
    ((1 - chosen({x}.softmax(-1), {ids})) ** 2 * chosen({x}.log_softmax(-1), {ids})).mean()
    ({x}[:, :-1].log_softmax(-1) * {y}.flip(0)[:, 1:].softmax(-1)).sum()
    F.mse_loss({x}, {y})
    F.mse_loss({x}, {y}, reduction="sum").sqrt()
    F.l1_loss({x}, {y})
    F.smooth_l1_loss({x}, {y}, beta=0.5)
    F.huber_loss({x}, {y}, delta=0.5)
    F.binary_cross_entropy_with_logits({x}, {y}.sigmoid())
    F.binary_cross_entropy_with_logits({x}, {y}.sigmoid(), pos_weight={y}[0, 0].abs())
    F.binary_cross_entropy({x}.tanh().sigmoid(), {y}.sigmoid())
    F.poisson_nll_loss({x}.tanh(), {y}.abs())
    F.soft_margin_loss({x}, {y}.sign())
    F.multi_margin_loss({x}.flatten(0, 1), {ids}.flatten())
    1 - F.cosine_similarity({x}, {y}, -1).mean()
    1 - 2 * ({x}.sigmoid() * ({y} > 0)).sum() / ({x}.sigmoid().sum() + ({y} > 0).sum())
    ({x}.flatten(0, 1) @ {y}.flatten(0, 1).T / {c}).log_softmax(-1).diagonal().mean()
    {x}.square().mean()
    {x}.var() + {x}.max()
    Clip.apply({x}.square().mean())
    Penalize.apply({x}.logsumexp(-1)).mean()
""")

# What a network returns. A caller sends gradients into the first.
RESULTS = _lines("""
    {loss},
    {loss},
    {loss},
    {loss}, ({x}.argmax(-1) == {ids}).double().mean()
    {loss}, {x}[:, :-1].detach().logsumexp(-1)
    {loss}, {x}
    {loss} + 0.1 * {hidden}.square().mean(), {hidden}
    chosen({x}.log_softmax(-1), {ids}),
    {hidden} * 2,
""")
