"""Chat models caption held-out images through stock transformers, greedily and with image splitting off.

    python benchmarks/captions.py HuggingFaceTB/SmolVLM-256M-Instruct small --test test.parquet

The last column scores each caption against the references of the next image, which shows what style alone is worth.
"""

import argparse
import io
import json
import re
import time
from pathlib import Path

import pyarrow.parquet
import torch
from PIL import Image
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from transformers import AutoModelForImageTextToText, AutoProcessor

from paredown.options import DataOptions

TOGETHER = 20


def captions(name: str, images: list[Image.Image], prompt: str) -> tuple[list[str], int]:
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # mapped tensors may be misaligned, which slows their products
    processor, written = AutoProcessor.from_pretrained(name, do_image_splitting=False), []
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    for start in range(0, len(images), TOGETHER):
        some = [[image] for image in images[start : start + TOGETHER]]
        inputs = processor(text=[text] * len(some), images=some, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=48, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        written += processor.batch_decode(ids, skip_special_tokens=True)
    return written, model.num_parameters()


def words(texts: list[str]) -> list[str]:
    return [" ".join(re.findall(r"\w+", text.lower())) for text in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--prompt", default=DataOptions.caption_prompt)
    parser.add_argument("--save", type=Path, help="a folder for the captions")
    arguments = parser.parse_args()
    rows = pyarrow.parquet.read_table(arguments.test).to_pylist()
    images = [Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB") for row in rows]
    references = {number: words(row["captions"]) for number, row in enumerate(rows)}
    print("| | Parameters | Seconds | CIDEr | BLEU-4 | Distinct | CIDEr on another image |\n|---|" + "---:|" * 6)
    for name in arguments.models:
        start = time.monotonic()
        written, size = captions(name, images, arguments.prompt)
        seconds, plain = time.monotonic() - start, words(written)
        own, shifted = ({n: [plain[n - shift]] for n in references} for shift in (0, 1))
        (cider, each), chance = Cider().compute_score(references, own), Cider().compute_score(references, shifted)[0]
        bleu, error = Bleu(4).compute_score(references, own, verbose=0)[0][3], each.std() / len(each) ** 0.5
        cells = f"{cider:.3f} ± {error:.3f} | {bleu:.3f} | {len(set(plain))} | {chance:.3f}"
        print(f"| {Path(name).name} | {size:,} | {seconds:.0f} | {cells} |", flush=True)
        if arguments.save:
            (arguments.save / f"{Path(name).name}.json").write_text(json.dumps(written, indent=0))


if __name__ == "__main__":
    main()
