"""Tiny models under the trainers of transformers, TRL and sentence-transformers."""

from dataclasses import dataclass

import torch
import transformers
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

from autoremat.peak import measure_peak_bytes

WORDS = 512


def llama(seed=0, layers=3, words=WORDS):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=words, hidden_size=32, intermediate_size=256, num_hidden_layers=layers,
        num_attention_heads=2, pad_token_id=0, bos_token_id=1, eos_token_id=2,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2", "unk_token": "w3"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **names)


def texts(**lengths):
    """A data set with a column of sentences of each of these lengths."""
    generator = torch.Generator().manual_seed(0)

    def column(length):
        rows = torch.randint(4, WORDS, (16, length), generator=generator).tolist()
        return ["".join(f" w{word}" for word in row) for row in rows]

    return Dataset.from_dict({name: column(length) for name, length in lengths.items()})


def arguments(folder, **options):
    return {
        "output_dir": str(folder), "max_steps": 3, "per_device_train_batch_size": 4,
        "learning_rate": 1e-3, "logging_steps": 1, "report_to": [], "save_strategy": "no",
        "disable_tqdm": True, "use_cpu": True, "bf16": False, "activation_checkpointing": False,
    } | options  # fmt: skip


@dataclass
class Run:
    logged: list
    peak_bytes: int


def train(trainer):
    """The peak is that of the loss and its backward pass. Generating a batch comes before."""
    peaks, step, prepare = [], trainer.training_step, trainer._prepare_inputs

    def measured(model, inputs, *rest):
        losses, prepared = [], prepare(inputs)
        trainer._prepare_inputs = lambda _: prepared
        peaks.append(measure_peak_bytes(lambda: losses.append(step(model, inputs, *rest))))
        del trainer._prepare_inputs
        return losses[0]

    trainer.training_step = measured
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    keys = "loss", "grad_norm", "entropy", "num_tokens", "rewards/margins", "eval_loss"
    return Run([x[key] for x in trainer.state.log_history for key in keys if key in x], max(peaks))
