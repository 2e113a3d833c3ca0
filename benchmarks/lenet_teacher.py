"""Trains LeNet-5 on MNIST as DAFL's authors do: with Adam, on whole images.

python benchmarks/lenet_teacher.py train.parquet DIR
"""

import argparse
import io

import pyarrow.parquet
import torch
from PIL import Image

from paredown.checkpoint.students import untrained

_EPOCHS, _BATCH = 10, 128


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("output")
    args = parser.parse_args()
    rows, source = pyarrow.parquet.read_table(args.train).to_pylist(), untrained("lenet5", seed=0)
    images = [Image.open(io.BytesIO(row["image"]["bytes"])) for row in rows]
    inputs = source.processor(images, return_tensors="pt").pixel_values
    labels, model = torch.tensor([row["label"] for row in rows]), source.model.to(memory_format=torch.channels_last)
    torch.manual_seed(0)
    batches = [batch for _ in range(_EPOCHS) for batch in torch.randperm(len(rows)).split(_BATCH)]
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs[batch]).logits, labels[batch]).backward()
        optimizer.step()
        schedule.step()
    model.to(memory_format=torch.contiguous_format).save_pretrained(args.output)
    source.processor.save_pretrained(args.output)


if __name__ == "__main__":
    main()
