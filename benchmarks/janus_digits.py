"""A small Janus learns to name and to draw MNIST digits, and is then compressed to half of its parameters.

    python benchmarks/janus_digits.py --train train.parquet --test test.parquet -o results

The saved models answer and draw through stock transformers. A classifier that shares nothing with them judges the
drawings. results/drawings.png has a block for each model, with a column for each digit.
"""

import argparse
import io
import time
from pathlib import Path

import janus_parts
import numpy
import pyarrow.parquet
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize
from transformers import AutoProcessor, JanusConfig, JanusForConditionalGeneration

import paredown

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SIDE, TOKENS, QUESTION, IMAGES = 20, 25, "which digit", 12_000
SHARED = {"quiet": True, "device": "cpu", "caption_prompt": QUESTION, "feature_model": "none", "eval_samples": 32}


def read(file: Path, count: int) -> tuple[list[Image.Image], torch.Tensor]:
    rows = pyarrow.parquet.read_table(file)[:count].to_pylist()
    images = (Image.open(io.BytesIO(row["image"]["bytes"])).crop((2, 2, 26, 26)) for row in rows)
    return [image.resize((SIDE, SIDE)).convert("RGB") for image in images], torch.tensor([r["label"] for r in rows])


def pixels_of(images: list[Image.Image]) -> torch.Tensor:
    return torch.from_numpy(numpy.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1


def descend(module: nn.Module, loss, steps: int, batch: int, count: int) -> None:
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        loss(torch.randint(count, (batch,))).backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()


def train_judge(pixels: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    stages = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((3, 16), (16, 32))]
    judge = nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(32 * (SIDE // 4) ** 2, 10))
    descend(judge, lambda rows: cross_entropy(judge(pixels[rows]), labels[rows]), 800, 64, len(labels))
    return judge


def train_tokenizer(model: nn.Module, pixels: torch.Tensor) -> None:
    """As Janus's own: codes are compared by angle."""

    def latents(images: torch.Tensor) -> torch.Tensor:
        return normalize(model.quant_conv(model.encoder(images))).permute(0, 2, 3, 1)

    def loss(rows: torch.Tensor) -> torch.Tensor:
        exact, book = latents(pixels[rows]), normalize(model.quantize.embedding.weight)
        rounded = book[(exact @ book.T).argmax(-1)]
        passed = (exact + (rounded - exact).detach()).permute(0, 3, 1, 2)
        error = mse_loss(model.decoder(model.post_quant_conv(passed)), pixels[rows])
        return error + mse_loss(rounded, exact.detach()) + 0.1 * mse_loss(exact, rounded.detach())

    nn.init.normal_(model.quantize.embedding.weight, std=0.1)
    for convolution in (module for module in model.modules() if isinstance(module, nn.Conv2d)):
        convolution.reset_parameters()
    descend(model, loss, 400, 24, len(pixels))


def new_model(config: JanusConfig | None = None) -> JanusForConditionalGeneration:
    text = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    vision = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "image_size": SIDE, "patch_size": 4}
    codes = {"num_embeddings": 64, "embed_dim": 4, "latent_channels": 16, "base_channels": 32, "num_res_blocks": 1}
    config = config or JanusConfig(
        text_config=text | janus_parts.IDS | {"model_type": "llama", "vocab_size": 32, "max_position_embeddings": 128},
        vision_config=vision | {"projection_dim": 128, "num_image_tokens": TOKENS},
        vq_config=codes | {"channel_multiplier": [1, 1, 1], "projection_dim": 128, "image_token_embed_dim": 128},
        image_token_id=janus_parts.IMAGE_TOKEN,
        tie_word_embeddings=False,
    )
    model = JanusForConditionalGeneration(config)
    for name, module in model.named_modules():  # at transformers' small default, two layers pass almost no signal
        if ("aligner" in name or "generation_" in name) and hasattr(module, "reset_parameters"):
            module.reset_parameters()
    nn.init.normal_(model.model.vision_model.embeddings.position_embedding.weight, std=0.2)
    model.generation_config = janus_parts.generation_config()
    return model


def learn(model: JanusForConditionalGeneration, data: Path, output: Path, **length) -> None:
    processor = janus_parts.make_processor([*DIGITS, *QUESTION.split()], SIDE, TOKENS)
    settings = {"batch_size": 32, "learning_rate": 2e-3, "train_embeddings": "on", "warmup_steps": 50}
    paredown.finetune(model, processor=processor, data=data, output=output, **settings, **length, **SHARED)


@torch.no_grad()
def score(folder: Path, judge: nn.Module, images: list[Image.Image], labels: torch.Tensor) -> tuple[str, torch.Tensor]:
    """A row of the table, and some drawings."""
    model, processor = JanusForConditionalGeneration.from_pretrained(folder), AutoProcessor.from_pretrained(folder)

    def prompt(*parts: dict) -> str:
        return processor.apply_chat_template([{"role": "user", "content": list(parts)}], add_generation_prompt=True)

    inputs = processor(
        text=[prompt({"type": "image"}, {"type": "text", "text": QUESTION})] * len(images), images=images
    )
    named = processor.batch_decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[:, -1:])
    shares = [numpy.mean([name == DIGITS[label] for name, label in zip(named, labels, strict=True)])]
    inputs = processor(text=[prompt({"type": "text", "text": digit}) for digit in DIGITS] * 50, generation_mode="image")
    for guidance in (1.001, 5):  # transformers needs more than 1
        torch.manual_seed(0)
        codes = model.generate(**inputs, generation_mode="image", do_sample=True, top_k=0, guidance_scale=guidance)
        drawn = model.decode_image_tokens(codes).clamp(-1, 1)
        shares.append((judge(drawn.permute(0, 3, 1, 2)).argmax(1) == torch.arange(10).repeat(50)).float().mean())
    spread = drawn.reshape(50, 10, -1).std(0).mean()
    cells = " | ".join(f"{100 * shares[at]:.1f}" for at in (0, 2, 1))
    return f"| {folder.name} | {model.num_parameters():,} | {cells} | {spread:.3f} |", drawn[:40]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--train", "--test"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1200, help="of the teacher")
    parser.add_argument("--seconds", type=int, default=90, help="for each student")
    arguments = parser.parse_args()
    folder, (images, labels), test = arguments.output, read(arguments.train, IMAGES), read(arguments.test, 2000)
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    judge, rows, data = train_judge(pixels_of(images), labels), [], folder / "digits.parquet"
    print(f"The judge is right on {(judge(pixels_of(test[0])).argmax(1) == test[1]).float().mean():.1%} of real digits")
    for image, label in zip(images, labels, strict=True):
        image.save(file := io.BytesIO(), "PNG")
        rows.append({"image": {"bytes": file.getvalue()}, "caption": DIGITS[label]})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    (folder / "prompts.txt").write_text("\n".join(DIGITS))
    (folder / "questions.txt").write_text(QUESTION)

    def teacher(output: Path) -> None:
        train_tokenizer((model := new_model()).model.vqmodel, pixels_of(images))
        learn(model, data, output, steps=arguments.steps)

    def compressed(output: Path, **source) -> None:
        settings = {"keep": "50%", "max_time": arguments.seconds, "questions": folder / "questions.txt"}
        paredown.compress(folder / "teacher", output=output, **source, **settings, **SHARED)

    def scratch(output: Path) -> None:
        small = paredown.load(folder / "compressed")
        (model := new_model(small.config)).model.vqmodel.load_state_dict(small.model.vqmodel.state_dict())
        learn(model, data, output, max_time=arguments.seconds)

    makers = {
        "teacher": teacher,
        "compressed": lambda output: compressed(output, data=data),
        "compressed from prompts alone": lambda output: compressed(output, prompts=folder / "prompts.txt"),
        "from scratch": scratch,
    }
    print("| | Parameters | Names | Draws | Without guidance | Spread | Seconds |\n|---|" + "---:|" * 6)
    blocks = []
    for name, make in makers.items():
        start = time.monotonic()
        if not (folder / name).exists():
            make(folder / name)
        seconds, (row, drawn) = time.monotonic() - start, score(folder / name, judge, *test)
        print(f"{row} {seconds:.0f} |", flush=True)
        grid = drawn.reshape(4, 10, SIDE, SIDE, 3).transpose(1, 2).reshape(4 * SIDE, 10 * SIDE, 3)
        blocks.append(nn.functional.pad(grid, (0, 0, 2, 2, 2, 2), value=1))
    sheet = torch.cat([torch.cat(blocks[:2], 1), torch.cat(blocks[2:], 1)])
    picture = Image.fromarray((sheet * 127.5 + 127.5).byte().numpy()).convert("L")
    picture.resize((2 * picture.width, 2 * picture.height), Image.Resampling.NEAREST).save(folder / "drawings.png")


if __name__ == "__main__":
    main()
