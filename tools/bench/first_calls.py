"""What a new process waits for. It uses only what every release of Husk has, and prints JSON."""

import functools
import json
import logging.handlers
import random
import sys
from typing import Any

import torch

import husk
from bench.demo import generate
from bench.models import quantize_int4, seeded_llama
from bench.timing import time_once


def make_model(layers: int = 30) -> Any:
    quantize_int4(model := seeded_llama(layers=layers))
    return model


def wait_in_demo(front_end: str) -> float:
    model, ids = make_model(), torch.arange(3, 40)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    generate(model, None, inputs, 2)
    is_jit = front_end == "jit"
    model.forward = (husk.jit if is_jit else torch.compile(backend="husk"))(model.forward)
    cold, warm = (generate(model, None, inputs, 40).seconds for _ in range(2))
    return cold - warm


def time_three_lengths(layers: str) -> float:
    forward = husk.jit(make_model(int(layers)).forward)
    calls = (functools.partial(forward, torch.arange(n)[None]) for n in (7, 12, 20))
    return sum(map(time_once, calls))


def count_traces(layers: str, padded: str) -> int:
    """In fifty requests. `padded` is the share of the batches whose rows differ in length."""
    model, draw = make_model(int(layers)), random.Random(0)
    logger = logging.getLogger("husk")
    logger.setLevel(logging.INFO)
    logger.addHandler(records := logging.handlers.BufferingHandler(1000))
    model.forward = husk.jit(model.forward)
    for _ in range(50):
        ids = torch.randint(3, 1000, (draw.choice([1, 1, 2, 3, 4]), draw.randint(4, 60)))
        mask = torch.ones_like(ids)
        for row in mask[1:] if draw.random() < float(padded) else ():
            row[: draw.randrange(1, len(row))] = 0
        model.generate(ids, attention_mask=mask, max_new_tokens=4, do_sample=False, pad_token_id=0)
    return 1 + sum("tracing again" in record.getMessage() for record in records.buffer)


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
