"""Hugging Face models trace whole as trainers call them, and take the path that eager takes."""

import copy

import pytest
import torch
import transformers
from accelerate.utils import convert_outputs_to_fp32

import autoremat
from autoremat.peak import measure_peak_bytes

SIZES = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
DECODER = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}


def causal(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1)
    return peft.get_peft_model(causal("llama", **DECODER), config)


MODELS = {
    "llama with lora": with_lora,
    "qwen3 with hidden states": lambda: causal("qwen3", output_hidden_states=True, **DECODER),
    "gemma3": lambda: causal("gemma3_text", **DECODER),
    "mistral": lambda: causal("mistral", **DECODER),
    "gpt2": lambda: causal("gpt2", attn_pdrop=0.0),
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(intermediate_size=64, attention_probs_dropout_prob=0.0, **SIZES)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_trainers_call_is_traced_and_needs_no_dense_mask(name, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    plain = MODELS[name]().train()
    planned = autoremat.optimize(copy.deepcopy(plain), "1GiB", exact=True)
    ids = torch.randint(1, 128, (2, 16))
    batch = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    if name != "bert":
        batch["num_items_in_batch"] = torch.tensor(64)
    found = []
    for model in (planned, plain):
        model.forward = convert_outputs_to_fp32(torch.autocast("cpu")(model.forward))
        torch.manual_seed(1)
        (loss := model(**batch).loss).backward()
        found.append([loss, *(weight.grad for weight in model.parameters())])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    plan = autoremat.get_plan(planned)
    assert plan.capture == "traced", plan.notes
    assert "scaled_dot_product" in plan.code
    assert "attn_mask" not in plan.code.replace("attn_mask = None", "")


TEXT = SIZES | DECODER | {"vocab_size": 8192}
VISION = {**SIZES, "intermediate_size": 64, "image_size": 16, "patch_size": 8}
IMAGE_TOKEN = {"image_token_index": 1, "vision_config": VISION}
WITH_IMAGES = {
    "llava": {"text_config": TEXT | {"model_type": "llama"}, **IMAGE_TOKEN},
    "gemma3": {"text_config": TEXT, "mm_tokens_per_image": 4, **IMAGE_TOKEN},
}


@pytest.mark.parametrize("name", WITH_IMAGES)
def test_a_model_that_counts_its_image_tokens_is_traced(name):
    """LLaVA also returns the rows of one tensor, and Gemma makes its mask with `vmap`."""

    def step(model):
        marks = {"token_type_ids": (ids == 1).long()} if name == "gemma3" else {}
        model(input_ids=ids, pixel_values=images, labels=ids, **marks).loss.backward()

    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(WITH_IMAGES[name]))
    plain = transformers.AutoModelForImageTextToText.from_config(config).train()
    planned, images = copy.deepcopy(plain), torch.randn(2, 3, 16, 16)
    ids = torch.randint(2, 128, (2, 96))
    ids[:, 1:5] = 1
    budget_bytes = measure_peak_bytes(lambda: step(plain)) // 3
    autoremat.optimize(planned, budget_bytes)
    assert measure_peak_bytes(lambda: step(planned)) <= budget_bytes
    assert autoremat.get_plan(planned).capture == "traced"
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (planned, plain)))
    ids[0, 9] = 1
    with pytest.raises(ValueError, match="tokens: 9"):
        step(planned)
