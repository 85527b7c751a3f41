"""A tiny BERT on gene tokens, and what two ranks see as they train it. `main` writes FOLDER/RANK.json."""

import json

import torch
import transformers

import cellpipes
from cellpipes.transformers import Trainer
from tests.loading.data import counts

PAD, MASK, CLS = 0, 1, 2


def tokens(cells, size=16, key="X"):
    vocabulary = {gene: 3 + i for i, gene in enumerate(cells.var[key].index)}
    return cells.batch(size).tokenize(key, 12, vocabulary=vocabulary, pad=PAD, cls=CLS)


def config(n_genes, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertConfig(vocab_size=n_genes + 3, max_position_embeddings=12, **sizes, **options)


class Recording(transformers.BertForMaskedLM):
    def __init__(self, config):
        super().__init__(config)
        self.steps = []

    def forward(self, input_ids, attention_mask, labels, index):
        if self.training:
            self.steps.append([index.tolist(), input_ids.tolist()])
        return super().forward(input_ids, attention_mask, labels=labels)


def arguments(folder, **options):
    usual = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no"}
    return transformers.TrainingArguments(str(folder), **usual | options)


DATA = counts(203)


def train(folder, checkpoint=None, seed=None, **options):
    """Return the trained model, and the rows that were read for it."""
    read = []
    pipe = tokens(cellpipes.open(DATA).shuffle(seed)).mask_tokens("X", 0.3, token=MASK)
    if not options.get("dataloader_num_workers"):
        pipe = pipe.map(lambda batch: read.append(batch["index"].tolist()) or batch)
    model = Recording(config(DATA.n_vars))
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 9} | options
    Trainer(model, arguments(folder, **options), train_dataset=pipe).train(checkpoint)
    return model, read


class Echo(torch.nn.Module):
    """Predicts each cell's row number."""

    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.ones(())), []

    def forward(self, index=None, rows=None):
        index = rows if index is None else index
        self.steps.append(index.tolist())
        return {"loss": self.weight.square()} if self.training else {"logits": index}


def indices_trained(folder, pipe, from_step=None):
    """Train up to step 9, with a checkpoint at each, and return each step's rows."""
    model, options = Echo(), {"save_strategy": "no" if from_step else "steps", "save_steps": 1}
    trainer = Trainer(model, arguments(folder, max_steps=9, **options), train_dataset=pipe)
    trainer.train(from_step and str(folder / f"checkpoint-{from_step}"))
    return model.steps


def classify(folder, cells, **options):
    """Return a classifier, and what the trainer says of these cells."""
    model = transformers.BertForSequenceClassification(
        config(DATA.n_vars, num_labels=2, initializer_range=1.0)
    )
    trainer = Trainer(model, arguments(folder, **options), inputs={"labels": "odd"})
    return model, trainer.predict(tokens(cells))


def labelled():
    return cellpipes.open(DATA).assign(odd=torch.arange(203) % 2).subset(torch.arange(202, 3, -1))


def main(folder):
    ranks = {"ddp_backend": "gloo"}
    whole, _ = train(folder, **ranks)
    torch.distributed.barrier()
    resumed, read = train(folder, str(folder / "checkpoint-9"), **ranks)
    _, output = classify(folder, labelled(), **ranks)
    report = {
        "whole": whole.steps,
        "resumed": resumed.steps,
        "read": read,
        "same weights": all(map(torch.equal, whole.parameters(), resumed.parameters())),
        "predictions": output.predictions.tolist(),
        "loss": output.metrics["test_loss"],
    }
    (folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(report))
    torch.distributed.barrier()
