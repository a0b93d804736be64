"""Classify texts with a pretrained encoder, training only a LoRA adapter and the classifier."""

import zlib

import torch
from peft import LoraConfig, get_peft_model
from torchmetrics.classification import MulticlassConfusionMatrix, MulticlassF1Score
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from flare_common.errors import FlareError

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
HELD_OUT_EVERY = 10

settings = {
    "steps": 2,
    "batch_size": 16,
    "best": "f1",
    "task": {"classes": ["negative", "positive"], "length": 64},
}
tokenizer = AutoTokenizer.from_pretrained(ENCODER)
collate = DataCollatorWithPadding(tokenizer)


def model(site):
    classes = len(site.options["classes"])
    base = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=classes)
    lora = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules=["query", "value"])
    return get_peft_model(base, lora)


def optimizer(model, site):
    return torch.optim.AdamW(model.parameters(), lr=2e-3)


def scorers(site):
    classes = len(site.options["classes"])
    return {"f1": MulticlassF1Score(classes), "confusion": MulticlassConfusionMatrix(classes)}


def train_data(site):
    return examples(site, held_out=False)


def validation_data(site):
    return examples(site, held_out=True)


def examples(site, held_out):
    """A text is held out by its own checksum, so that adding others never moves it."""
    length = site.options["length"]
    return [
        {**tokenizer(text, truncation=True, max_length=length), "labels": label}
        for label, text in labelled_texts(site)[site.index :: site.count]
        if (zlib.crc32(text.encode()) % HELD_OUT_EVERY == 0) == held_out
    ]


def labelled_texts(site):
    """Each line of CLASS.txt is a text of that class. A device may lack some of the files."""
    classes, texts = site.options["classes"], []
    if not site.data.is_dir():
        raise FlareError(f"--data must be a folder of CLASS.txt files, which {site.data} is not.")
    for path in sorted(site.data.glob("[!.]*.txt")):
        if path.stem not in classes:
            raise FlareError(f"{path} is of no class in {classes}. Use --set task.classes=[…].")
        try:
            lines = map(str.strip, path.read_text(encoding="utf-8-sig").split("\n"))
        except UnicodeError as error:
            raise FlareError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        texts += [(classes.index(path.stem), line) for line in lines if line]
    return texts
