"""Hugging Face models trace whole as trainers call them, and take the path that eager takes."""

import copy

import pytest
import torch
import transformers
from accelerate.utils import convert_outputs_to_fp32

import autoremat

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
