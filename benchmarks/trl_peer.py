"""TRL's two distillation trainers on fixed windows of a text, with forward KL at temperature 1.

    python benchmarks/trl_peer.py STUDENT --teacher MODEL --data train.txt --steps 12 -o folder

DistillationTrainer has the leaner loss, but always generates its own samples. Here it is handed the text instead, which
spares it that work. It prints the time of each step as JSON; with --save-at, it saves the model at those times.
"""

import argparse
import json
import math
import time
from pathlib import Path

import torch
from datasets import Dataset
from protocol import WINDOW, peak_memory, read_text
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DistillationConfig, DistillationTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer


class GivenText(DistillationTrainer):
    def _generate_and_score_completions(self, inputs):
        ids = torch.tensor([row["input_ids"] for row in inputs], device=self.accelerator.device)
        mask = torch.ones_like(ids)
        parts = {"prompt_ids": ids[:, :1], "prompt_mask": mask[:, :1], "completion_ids": ids[:, 1:]}
        return parts | {"completion_mask": mask[:, 1:], "num_items_in_batch": mask[:, 1:].sum()}


class Clock(TrainerCallback):
    """With a time limit, the schedule follows the clock, so that the rate has decayed when the time is up."""

    def __init__(self, options, tokenizer):
        self.options, self.tokenizer, self.times, self.saved = options, tokenizer, [], {}
        self.start, self.due = time.perf_counter(), sorted(options.save_at)

    def share(self, step):
        done = (time.perf_counter() - self.start) / max(self.options.save_at) if self.options.save_at else 0
        return min(1, (step + 1) / 8) * (1 + math.cos(math.pi * min(done, 1))) / 2

    def on_step_end(self, args, state, control, model, **kwargs):
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        self.times.append(time.perf_counter() - self.start)
        if self.due and self.times[-1] >= self.due[0]:
            folder = self.options.output / f"{self.due.pop(0):g}"
            model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
            self.saved[str(folder)] = self.times[-1]
            self.start += time.perf_counter() - self.start - self.times[-1]  # saving does not count
            control.should_training_stop = not self.due


def collate(rows):
    ids = torch.tensor([row["input_ids"] for row in rows])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("student")
    add("--teacher", required=True)
    add("--data", required=True)
    add("--trainer", choices=["gkd", "distillation"], default="gkd")
    add("--steps", type=int, default=10**5)
    add("--save-at", type=float, nargs="*", default=[], help="seconds; training ends at the last")
    add("--rows", type=int, default=2, help="windows in a step")
    add("--accumulation", type=int, default=1, help="passes in a step")
    add("--learning-rate", type=float, default=2e-4)
    add("--momentum", type=float, default=0.4, help="as paredown's at this batch; it serves TRL better than 0.9 too")
    add("--attention", default="sdpa")
    add("--train-embeddings", action="store_true")
    add("--bf16-weights", action="store_true", help="no fp32 copy: faster, but small updates are rounded away")
    add("--compile", action="store_true")
    add("--checkpointing", action="store_true")
    add("--liger", action="store_true")
    add("-o", "--output", type=Path, required=True)
    return parser.parse_args()


def main():
    options = parse_options()
    tokenizer = AutoTokenizer.from_pretrained(options.teacher)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    clock = Clock(options, tokenizer)
    ids = tokenizer(read_text(options.data, "train"), verbose=False)["input_ids"]
    rows = [ids[start : start + WINDOW] for start in range(0, len(ids) - WINDOW, WINDOW)]
    data = Dataset.from_dict({"input_ids": rows, "prompt": [""] * len(rows)})
    dtypes = {
        options.student: torch.bfloat16 if options.bf16_weights else torch.float32,
        options.teacher: torch.bfloat16,
    }
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation=options.attention, use_cache=False)
        for name, dtype in dtypes.items()
    )
    for matrix in (student.get_input_embeddings(), student.get_output_embeddings()):
        matrix.requires_grad_(options.train_embeddings)
    if options.compile:  # block by block: the trainers' own option leaves out the teacher, and compiles for minutes
        for model in (student, teacher):
            for block in model.base_model.layers:
                block.compile()
    trained = [weight for weight in student.parameters() if weight.requires_grad]
    student.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(
        trained, options.learning_rate, betas=(options.momentum, 0.95), weight_decay=0, fused=True
    )
    settings = {
        "output_dir": str(options.output),
        "max_steps": options.steps,
        "per_device_train_batch_size": options.rows // options.accumulation,
        "gradient_accumulation_steps": options.accumulation,
        "gradient_checkpointing": options.checkpointing,
        "use_liger_kernel": options.liger,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": not options.bf16_weights,
        "beta": 0.0,
        "temperature": 1.0,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    shared = {"model": student, "teacher_model": teacher, "train_dataset": data, "processing_class": tokenizer}
    shared |= {
        "callbacks": [clock],
        "optimizers": (optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, clock.share)),
    }
    if options.trainer == "gkd":
        trainer = GKDTrainer(args=GKDConfig(lmbda=0.0, **settings), data_collator=collate, **shared)
    else:
        trainer = GivenText(args=DistillationConfig(**settings), **shared)
    trainer.train()
    result = {"times": clock.times, "saved": clock.saved, "memory": peak_memory()}
    print(json.dumps(result | {"trained": sum(weight.numel() for weight in trained)}))


if __name__ == "__main__":
    main()
