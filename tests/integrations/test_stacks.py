"""Training libraries log the same losses with one added line, at half the peak."""

import copy

import lightning
import pytest
import torch
from accelerate import Accelerator
from benchmarks import zoo
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from torch.utils.data import DataLoader
from transformers import LlamaForCausalLM, Trainer, TrainingArguments

import autoremat
from autoremat.peak import measure_peak_bytes


def lora():
    config = LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1)
    return get_peft_model(zoo.load("llama").model, config)


def rows():
    """Of different lengths, with a column that Trainer must prune by the model's signature."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(64, 128, (32,), generator=generator).tolist()
    ids = (torch.randint(3, zoo.VOCABULARY, (n,), generator=generator) for n in lengths)
    return [{"input_ids": row, "labels": row, "text": "unused"} for row in ids]


def pad(batch):
    fills = {"input_ids": 0, "labels": -100}
    padded = {
        key: nn.utils.rnn.pad_sequence([row[key] for row in batch], True, fills[key])
        for key in batch[0]
    }
    return padded | {"attention_mask": (padded["input_ids"] != 0).long()}


class MeasuredTrainer(Trainer):
    def __init__(self, model, folder, **options):
        arguments = TrainingArguments(
            folder, per_device_train_batch_size=4, gradient_accumulation_steps=2, max_steps=4,
            learning_rate=0.01, logging_steps=1, eval_strategy="steps", eval_steps=2, save_steps=2,
            use_cpu=True, report_to=[], disable_tqdm=True, **options,
        )  # fmt: skip
        super().__init__(model, arguments, pad, rows(), rows()[:4])
        self.peak_bytes = 0

    def training_step(self, *args):
        step, losses = super().training_step, []
        peak_bytes = measure_peak_bytes(lambda: losses.append(step(*args)))
        self.peak_bytes = max(self.peak_bytes, peak_bytes)
        return losses[0]

    def losses(self, resume=None):
        self.train(resume)
        keys = ("loss", "grad_norm", "eval_loss")
        return [entry[key] for entry in self.state.log_history for key in keys if key in entry]


def test_trainer_with_lora_evaluates_generates_saves_and_resumes(tmp_path):
    eager = MeasuredTrainer(lora(), tmp_path / "eager")
    expected, budget = eager.losses(), eager.peak_bytes // 2
    planned = MeasuredTrainer(autoremat.optimize(lora(), budget), tmp_path / "planned")
    assert planned.losses() == expected
    assert planned.peak_bytes <= budget

    planned.model.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(zoo.load("llama").model, tmp_path / "adapter")
    prompt = {"input_ids": rows()[0]["input_ids"][None, :8], "max_new_tokens": 4}
    texts = [m.eval().generate(**prompt).tolist() for m in (eager.model, planned.model, loaded)]
    assert texts[0] == texts[1] == texts[2]

    resumed = MeasuredTrainer(autoremat.optimize(lora(), budget), tmp_path / "resumed")
    assert resumed.losses(str(tmp_path / "planned" / "checkpoint-2")) == expected
    assert resumed.peak_bytes <= budget


def test_trainer_in_bf16_with_adapters_added_after_optimize(tmp_path):
    eager = MeasuredTrainer(lora(), tmp_path, bf16=True)
    expected, budget = eager.losses(), eager.peak_bytes // 2
    base = autoremat.optimize(zoo.load("llama").model, budget)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
    planned = MeasuredTrainer(model, tmp_path, bf16=True)
    assert planned.losses() == expected
    assert planned.peak_bytes <= budget


def test_save_pretrained_loads_without_autoremat(tmp_path):
    model = zoo.load("llama").model
    autoremat.optimize(model, "50%").save_pretrained(tmp_path)
    loaded = LlamaForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def network():
    torch.manual_seed(0)
    blocks = [
        (nn.Linear(32, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 32)) for _ in range(6)
    ]
    return nn.Sequential(*(layer for block in blocks for layer in block))


def batches():
    return torch.randn(3, 1024, 32, generator=torch.Generator().manual_seed(0))


def assert_same_at_half(run):
    """`run(prepare)` trains a model that it passes through `prepare`, for its losses and peak."""
    expected, eager_bytes = run(lambda model: model)
    losses, peak_bytes = run(lambda model: autoremat.optimize(model, eager_bytes // 2, exact=True))
    assert losses == expected
    assert peak_bytes <= eager_bytes // 2


def loop(model, forward_and_backward, update):
    losses, peaks = [], []
    for x in batches():
        peaks.append(measure_peak_bytes(lambda: losses.append(forward_and_backward(x))))  # noqa: B023
        update()
        model.zero_grad()
    return losses, max(peaks)


@pytest.mark.parametrize("optimize_first", [True, False])
def test_accelerate_in_bf16(optimize_first):
    def run(prepare):
        accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), network()
        model = prepare(model) if optimize_first else model
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        model = model if optimize_first else prepare(model)

        def step(x):
            accelerator.backward(loss := model(x).mean())
            return loss.item()

        losses, peak_bytes = loop(model, step, optimizer.step)
        plain = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        with torch.no_grad():
            return [*losses, plain(batches()[0]).mean().item()], peak_bytes

    assert_same_at_half(run)


def test_restore_reaches_beneath_accelerates_wrapper():
    model = Accelerator(cpu=True, mixed_precision="bf16").prepare(
        autoremat.optimize(network(), 2000)
    )
    autoremat.restore(model)(batches()[0]).mean().backward()
    with pytest.raises(ValueError, match="not optimized"):
        autoremat.get_plan(model)


def test_grad_scaler_skips_the_same_overflow(capture):
    def run(prepare):
        model, scaler = (
            prepare(network()),
            torch.amp.GradScaler("cpu", 2.0**24, backoff_factor=1e-4),
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            with torch.autocast("cpu", torch.float16):
                loss = model(x).float().mean()
            scaler.scale(loss).backward()
            return loss.item()

        result = loop(model, step, lambda: (scaler.step(optimizer), scaler.update()))
        assert scaler.get_scale() < 2.0**24
        return result

    assert_same_at_half(run)


class Denoiser(lightning.LightningModule):
    """As is common, its training step never calls `forward`."""

    def __init__(self):
        super().__init__()
        self.network, self.losses, self.peak_bytes = network(), [], 0

    def training_step(self, x, batch_idx):
        loss = nn.functional.mse_loss(self.network(x + torch.randn_like(x)), x)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, x):
        self.log("validation", self.network(x).mean())

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        self.peak_bytes = max(self.peak_bytes, measure_peak_bytes(closure))
        optimizer.step(lambda: None)
        self.losses.append(self.trainer.callback_metrics["loss_step"].item())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_plans_the_training_step(tmp_path, precision):
    def run(prepare):
        module, data = prepare(Denoiser()), DataLoader(batches(), batch_size=None)
        trainer = lightning.Trainer(
            accelerator="cpu", precision=precision, max_epochs=2, logger=False,
            enable_progress_bar=False, enable_model_summary=False, default_root_dir=tmp_path,
        )  # fmt: skip
        trainer.fit(module, data, data)
        modules.append(module)
        return [*module.losses, trainer.callback_metrics["validation"].item()], module.peak_bytes

    modules = []
    assert_same_at_half(run)
    assert autoremat.get_stats(modules[1]).steps == 6
    assert "training_step" not in vars(autoremat.restore(modules[1]))


def test_lightning_copies_train_their_own_weights():
    module = autoremat.optimize(Denoiser(), "50%")
    twin = copy.deepcopy(module)
    twin.training_step(batches()[0], 0).backward()
    assert module.network[0].weight.grad is None
    assert autoremat.get_stats(twin).ops_recomputed > 0


class ManualDenoiser(Denoiser):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, x, batch_idx):
        noisy = x + torch.randn_like(x)  # an input of the network, so outside its budget

        def passes():
            loss = nn.functional.mse_loss(self.network(noisy), x)
            self.manual_backward(loss)
            self.losses.append(loss.item())

        self.optimizers().zero_grad()
        self.peak_bytes = max(self.peak_bytes, measure_peak_bytes(passes))
        self.optimizers().step()


def test_lightning_with_manual_optimization_plans_the_networks(tmp_path):
    def run(prepare):
        module = prepare(ManualDenoiser())
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, logger=False, limit_val_batches=0,
            enable_progress_bar=False, enable_model_summary=False, default_root_dir=tmp_path,
        )  # fmt: skip
        trainer.fit(module, DataLoader(batches(), batch_size=None))
        return module.losses, module.peak_bytes

    assert_same_at_half(run)
