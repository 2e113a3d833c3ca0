"""Asks chat models simple questions through plain transformers, and counts the answers that are right and that stop.

python benchmarks/answers.py HuggingFaceTB/SmolLM2-135M-Instruct small
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

# Model-written. An answer counts as right if it holds the word beside the question.
QUESTIONS = {
    "What is the capital of France?": "paris",
    "What color is the sky on a clear day?": "blue",
    "How many days are in a week?": "seven|7",
    "What do cows drink?": "water",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "What is the largest planet in our solar system?": "jupiter",
    "Which animal says meow?": "cat",
    "What is the opposite of hot?": "cold",
    "What is water made of?": "hydrogen",
    "What do bees make?": "honey",
    "In which country is Tokyo?": "japan",
    "What is 2 + 2?": "four|4",
    "Name a fruit that is yellow.": "banana|lemon|mango|pineapple",
    "What do plants need to grow?": "water|light",
    "Which season comes after winter?": "spring",
    "What is the sun?": "star",
    "What language do people speak in Spain?": "spanish",
    "How many legs does a dog have?": "four|4",
    "What is the first month of the year?": "january",
    "Where do fish live?": "water|ocean|sea",
    "What is ice?": "water",
    "Who was the first president of the United States?": "washington",
    "What is Python used for?": "programming|development|data",
    "Which organ pumps blood?": "heart",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--show", action="store_true", help="print the answers too")
    options = parser.parse_args()
    print("| Model | Right | Stop |\n|---|---:|---:|")
    for name in options.models:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(name)
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=options.max_new_tokens, do_sample=False)
        written = written[:, inputs["input_ids"].shape[1] :]
        stopped = torch.isin(written, torch.tensor(model.generation_config.eos_token_id)).any(1).sum()
        answers = tokenizer.batch_decode(written, skip_special_tokens=True)
        pairs = zip(answers, QUESTIONS.values(), strict=True)
        right = sum(any(word in answer.lower() for word in words.split("|")) for answer, words in pairs)
        print(f"| {name} | {right} of {len(answers)} | {stopped} of {len(answers)} |")
        if options.show:
            print(*map(repr, answers), sep="\n")


if __name__ == "__main__":
    main()
