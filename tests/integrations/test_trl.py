"""TRL and sentence-transformers replace `forward` or go around it, and the budget still holds."""

import pytest
import trl
from peft import LoraConfig
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses
from trainers import WORDS, arguments, llama, texts, tokenizer, train
from transformers import BertConfig, BertModel, set_seed

import autoremat

pytestmark = pytest.mark.usefixtures("offline")


@pytest.fixture(autouse=True)
def narrow_tiles(monkeypatch):
    """TRL's head has a buffer of 32,768 logits for each token, which would dwarf these models."""
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", WORDS // 4)


def sft(model, options, **given):
    return trl.SFTTrainer(model, trl.SFTConfig(**options), train_dataset=texts(text=127), **given)


def dpo(model, options, **given):
    data, reference = texts(prompt=16, chosen=48, rejected=40), llama(seed=1)
    reference = None if given["peft_config"] else reference
    return trl.DPOTrainer(model, reference, trl.DPOConfig(**options), train_dataset=data, **given)


def grpo(model, options, **given):
    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    config = trl.GRPOConfig(**options, num_generations=2, max_completion_length=4)
    return trl.GRPOTrainer(model, reward, config, train_dataset=texts(prompt=120), **given)


def distillation(model, options, **given):
    config = trl.DistillationConfig(**options, max_completion_length=4)
    return trl.DistillationTrainer(
        model, teacher_model=llama(seed=1), args=config, train_dataset=texts(prompt=120), **given
    )


def assert_same_within(share, where, new_model, new_trainer):
    eager = train(new_trainer(new_model()))
    model, budget = new_model(), int(share * eager.peak_bytes)
    if where == "before":
        autoremat.optimize(model, budget)
    trainer = new_trainer(model)
    if where != "before":
        autoremat.optimize(trainer if where == "trainer" else trainer.model, budget)
    planned = train(trainer)
    assert planned.logged == pytest.approx(eager.logged, rel=1e-4, abs=1e-6)
    assert planned.peak_bytes <= budget


@pytest.mark.parametrize(
    ("build", "where", "lora"),
    [
        (sft, "before", True),
        (sft, "after", False),
        (dpo, "before", False),
        (grpo, "trainer", False),
        (distillation, "before", True),
    ],
)
def test_trl(build, where, lora, tmp_path):
    def new_trainer(model):
        adapters = LoraConfig(task_type="CAUSAL_LM") if lora else None
        return build(model, arguments(tmp_path), processing_class=tokenizer(), peft_config=adapters)

    assert_same_within(0.6, where, llama, new_trainer)


def test_a_budget_given_before_trl_replaces_forward_can_be_refused(tmp_path):
    model = autoremat.optimize(llama(), "100kB")
    with pytest.raises(autoremat.BudgetError):
        sft(model, arguments(tmp_path), processing_class=tokenizer()).train()


def test_sentence_transformers(tmp_path):
    """The loss runs the model once for each column."""
    set_seed(0)
    config = BertConfig(
        vocab_size=WORDS, hidden_size=32, intermediate_size=256, num_hidden_layers=2,
        num_attention_heads=2,
    )  # fmt: skip
    BertModel(config).save_pretrained(tmp_path / "bert")
    tokenizer().save_pretrained(tmp_path / "bert")

    def new_trainer(model):
        options = SentenceTransformerTrainingArguments(**arguments(tmp_path))
        loss, data = losses.MultipleNegativesRankingLoss(model), texts(anchor=96, positive=64)
        return SentenceTransformerTrainer(model, options, data, loss=loss)

    def new_model():
        return SentenceTransformer(str(tmp_path / "bert"), device="cpu")

    assert_same_within(0.5, "before", new_model, new_trainer)
