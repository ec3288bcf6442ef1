"""A tokenizer that needs no download. As a script under torchrun, trains a masked LM with it."""

import json
import random
import sys
from pathlib import Path

import torch.distributed as dist
import transformers

import batchops

WORDS = [f"word{number}" for number in range(40)]


def make_tokenizer():
    tokens = ["[UNK]", "[CLS]", "[PAD]", "[SEP]", "[MASK]", *WORDS]
    return transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})


def make_samples(tokenizer, count, **options):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS[:8], k=rng.randint(1, 30))) for _ in range(count + 1)]
    return [tokenizer(texts[i], texts[i + 1], **options) for i in range(count)]


def train(folder):
    tokenizer = make_tokenizer()
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        pad_token_id=tokenizer.pad_token_id,
    )
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        num_train_epochs=4,
        learning_rate=1e-2,
        logging_strategy="epoch",
        save_strategy="no",
        report_to=[],
    )
    trainer = transformers.Trainer(
        transformers.BertForMaskedLM(config),
        arguments,
        data_collator=batchops.Collator(tokenizer, mlm_probability=0.15),
        train_dataset=make_samples(tokenizer, 100),  # which three ranks cannot share evenly
    )
    trainer.train()
    report = {
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "weights": sum(weight.sum().item() for weight in trainer.model.parameters()),
    }
    Path(folder, f"rank{arguments.process_index}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    train(sys.argv[1])
    # Joins gloo's threads: one that frees a tensor while Python exits aborts the process. They
    # last as long as the model that uses them, so this must come after train() has returned.
    dist.destroy_process_group()
