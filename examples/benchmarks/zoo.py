"""Stock models with random weights at small sizes, each called as its users call it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

BATCH, LENGTH, WIDTH, HEADS, VOCABULARY = 8, 128, 64, 4, 256


@dataclass
class Workload:
    model: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    loss_of: Callable[[Any], Tensor] = lambda output: output.loss

    def step(self) -> Tensor:
        output = self.model(*self.args, **self.kwargs)
        loss = self.loss_of(output)
        loss.backward()
        return loss.detach()


def _tokens(masked: bool, length: int = LENGTH) -> dict[str, Tensor]:
    ids = torch.randint(3, VOCABULARY, (BATCH, length))
    batch = {"input_ids": ids, "labels": ids.clone()}
    return batch | _mask(ids) if masked else batch


def _mask(like: Tensor) -> dict[str, Tensor]:
    """Pads the rows to different lengths."""
    rows, length = like.shape[0], like.shape[-1]
    lengths = torch.linspace(length, length // 2, rows).long()
    return {"attention_mask": (torch.arange(length) < lengths[:, None]).long()}


def _decoder_sizes() -> dict[str, int]:
    return {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 3 * WIDTH,
        "num_hidden_layers": 4,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS // 2,
    }


def _seq2seq_sizes() -> dict[str, int]:
    sizes = {"layers": 3, "attention_heads": HEADS, "ffn_dim": 4 * WIDTH}
    halves = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in sizes.items()}
    return {"vocab_size": VOCABULARY, "d_model": WIDTH, **halves}


def gpt2(masked: bool = False) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=VOCABULARY, n_embd=WIDTH, n_head=HEADS, n_layer=4)
    return Workload(GPT2LMHeadModel(config), kwargs=_tokens(masked))


def llama(masked: bool = False) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    return Workload(LlamaForCausalLM(LlamaConfig(**_decoder_sizes())), kwargs=_tokens(masked))


def bert(masked: bool = False) -> Workload:
    from transformers import BertConfig, BertForMaskedLM

    return Workload(BertForMaskedLM(BertConfig(**_decoder_sizes())), kwargs=_tokens(masked))


def t5(masked: bool = False) -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=VOCABULARY, d_model=WIDTH, d_kv=WIDTH // HEADS, d_ff=4 * WIDTH,
        num_layers=3, num_heads=HEADS, decoder_start_token_id=0,
    )  # fmt: skip
    return Workload(T5ForConditionalGeneration(config), kwargs=_tokens(masked))


def bart(masked: bool = False) -> Workload:
    from transformers import BartConfig, BartForConditionalGeneration

    config = BartConfig(max_position_embeddings=LENGTH, **_seq2seq_sizes())
    return Workload(BartForConditionalGeneration(config), kwargs=_tokens(masked))


def whisper(masked: bool = False) -> Workload:
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    config = WhisperConfig(
        num_mel_bins=16, max_source_positions=LENGTH, max_target_positions=64, pad_token_id=0,
        bos_token_id=1, eos_token_id=2, decoder_start_token_id=1, apply_spec_augment=True,
        **_seq2seq_sizes(),
    )  # fmt: skip
    audio = torch.randn(BATCH, 16, 2 * LENGTH)
    batch = {"input_features": audio, "labels": _tokens(False, 48)["labels"]}
    return Workload(
        WhisperForConditionalGeneration(config), kwargs=batch | (_mask(audio) if masked else {})
    )


def wav2vec2(masked: bool = False) -> Workload:
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    config = Wav2Vec2Config(
        hidden_size=WIDTH, intermediate_size=4 * WIDTH, num_hidden_layers=6,
        num_attention_heads=HEADS, conv_dim=(16,) * 7, num_conv_pos_embeddings=16,
    )  # fmt: skip
    audio = torch.randn(4, 32_000)
    batch = {"input_values": audio, "labels": torch.randint(1, 32, (4, 12))}
    return Workload(Wav2Vec2ForCTC(config), kwargs=batch | (_mask(audio) if masked else {}))


def mixtral(masked: bool = False) -> Workload:
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(num_local_experts=4, output_router_logits=True, **_decoder_sizes())
    return Workload(MixtralForCausalLM(config), kwargs=_tokens(masked))


def lora_llama(masked: bool = False) -> Workload:
    from peft import LoraConfig, get_peft_model

    workload = llama(masked)
    config = LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, init_lora_weights=False)
    workload.model = get_peft_model(workload.model, config)
    return workload


def diffusers_unet() -> Workload:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(16, 32), norm_num_groups=8, cross_attention_dim=32,
        attention_head_dim=2, down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )  # fmt: skip
    noisy, noise = torch.randn(2, 4, 4, 32, 32)
    args = noisy, torch.randint(1000, (4,)), torch.randn(4, 16, 32)
    return Workload(model, args, loss_of=lambda out: nn.functional.mse_loss(out.sample, noise))


def _classifier(model: nn.Module, side: int) -> Workload:
    labels = torch.randint(10, (BATCH,))
    images = torch.randn(BATCH, 3, side, side)
    return Workload(model, (images,), loss_of=lambda out: nn.functional.cross_entropy(out, labels))


def densenet() -> Workload:
    from torchvision.models import DenseNet

    return _classifier(DenseNet(12, (4, 6, 4), 16, drop_rate=0.1, num_classes=10), 64)


def swin() -> Workload:
    from torchvision.models import SwinTransformer

    return _classifier(
        SwinTransformer([4, 4], 24, [2, 2, 2], [2, 4, 4], [4, 4], num_classes=10), 64
    )


def faster_rcnn() -> Workload:
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
    from torchvision.models.resnet import Bottleneck, ResNet

    trunk = ResNet(Bottleneck, [3, 3, 1, 1], width_per_group=8)
    backbone = BackboneWithFPN(trunk, {"layer1": "0", "layer2": "1"}, [256, 512], 16)
    anchors = ((16,), (32,), (64,)), ((0.5, 1.0, 2.0),) * 3
    model = FasterRCNN(
        backbone, min_size=128, max_size=160, box_batch_size_per_image=64,
        box_head=TwoMLPHead(16 * 7 * 7, 64), box_predictor=FastRCNNPredictor(64, 5),
        rpn_anchor_generator=AnchorGenerator(*anchors),
    )  # fmt: skip
    images = [torch.rand(3, 128, 128 + 8 * i) for i in range(4)]
    boxes = torch.tensor([[10.0, 10, 60, 70], [50, 40, 120, 110]])
    targets = [{"boxes": boxes + i, "labels": torch.tensor([1, 3])} for i in range(4)]
    return Workload(model, (images, targets), loss_of=lambda losses: sum(losses.values()))


def transformer() -> Workload:
    model = nn.Transformer(WIDTH, HEADS, 3, 3, 4 * WIDTH, batch_first=True)
    source, target = torch.randn(2, BATCH, 64, WIDTH)
    causal = {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(64)}
    return Workload(model, (source, target), causal, lambda output: output.mean())


def lstm() -> Workload:
    model = nn.LSTM(WIDTH, WIDTH, num_layers=8, dropout=0.1, batch_first=True)
    sequences = torch.randn(2 * BATCH, LENGTH, WIDTH)
    return Workload(model, (sequences,), loss_of=lambda output: output[0].mean())


HUGGING_FACE = {
    build.__name__: build
    for build in (gpt2, llama, bert, t5, bart, whisper, wav2vec2, mixtral, lora_llama)
}
OTHERS = {
    build.__name__: build
    for build in (diffusers_unet, densenet, swin, faster_rcnn, transformer, lstm)
}
NAMES = [
    *(name + variant for name in HUGGING_FACE for variant in ("", "+mask", "+checkpointing")),
    *OTHERS,
]


def load(name: str) -> Workload:
    """The same weights and inputs each time."""
    torch.manual_seed(0)
    base, _, variant = name.partition("+")
    workload = OTHERS[base]() if base in OTHERS else HUGGING_FACE[base](variant == "mask")
    if variant == "checkpointing":
        workload.model.gradient_checkpointing_enable()
    workload.model.train()
    return workload
