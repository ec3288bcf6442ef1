"""Fine-tunes a small BERT with transformers' Trainer, padding the batches in three ways.

Every run starts from the same weights and sees the same made-up reviews. Needs the `examples`
extra, and downloads the tokenizer of google-bert/bert-base-uncased.
"""

import argparse
import random
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers

import batchops

MAX_LENGTH = 512
OPINIONS = (["dull", "clumsy", "tedious", "weak"], ["moving", "witty", "superb", "fresh"])
SUBJECTS = ["plot", "acting", "music", "ending", "dialogue", "photography"]

Samples = list[dict[str, Any]]


def make_reviews(count: int, tokenizer: Any, **padding: Any) -> Samples:
    """Mostly short, with a long tail. Nine sentences in ten agree with the label."""
    rng, samples = random.Random(0), []
    for _ in range(count):
        label = rng.randrange(2)
        sentences = [
            f"The {rng.choice(SUBJECTS)} was {rng.choice(OPINIONS[label ^ (rng.random() < 0.1)])}."
            for _ in range(3 + int(rng.lognormvariate(2, 0.7)))
        ]
        encoded = tokenizer(" ".join(sentences), truncation=True, max_length=MAX_LENGTH, **padding)
        samples.append({**encoded, "label": label})
    return samples


def fine_tune(
    samples: Samples, collator: Callable[..., Any], vocab_size: int
) -> tuple[float, float]:
    """The samples trained on in a second, and the accuracy on a fifth that is held out."""
    transformers.set_seed(0)
    config = transformers.BertConfig(
        vocab_size=vocab_size,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=256,
    )
    held_out = len(samples) // 5
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            transformers.BertForSequenceClassification(config),
            transformers.TrainingArguments(
                folder,
                num_train_epochs=1,
                learning_rate=2e-3,
                save_strategy="no",
                report_to=[],
                dataloader_pin_memory=torch.cuda.is_available(),
            ),
            data_collator=collator,
            train_dataset=samples[held_out:],
        )
        speed = trainer.train().metrics["train_samples_per_second"]
        result = trainer.predict(samples[:held_out])
    return speed, (result.predictions.argmax(1) == result.label_ids).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--reviews", type=int, default=1000)
    count = parser.parse_args().reviews
    if count < 10:
        parser.error("--reviews must be 10 or more")

    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    ragged = make_reviews(count, tokenizer)
    fixed = make_reviews(count, tokenizer, padding="max_length")
    runs = {
        f"fixed padding to {MAX_LENGTH}": (fixed, transformers.default_data_collator),
        "DataCollatorWithPadding": (ragged, transformers.DataCollatorWithPadding(tokenizer)),
        "batchops.Collator": (ragged, batchops.Collator(tokenizer)),
    }
    fine_tune(ragged[:50], batchops.Collator(tokenizer), len(tokenizer))  # so no run starts cold
    results = {name: fine_tune(*run, len(tokenizer)) for name, run in runs.items()}
    print(f"\n{sum(len(each['input_ids']) for each in ragged) / count:.0f} tokens a review")
    for name, (speed, accuracy) in results.items():
        print(f"{name:<26}{speed:>8.1f} samples a second, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
