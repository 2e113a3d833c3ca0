"""Short runs on real models."""

import random

import chats
import pictures
import pytest
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, pipeline

import paredown
from paredown.cli import main
from paredown.data.subjects import shown_scenes

pytestmark = pytest.mark.hub


def test_a_compressed_chat_model_still_answers_and_stops(tmp_path):
    shortened = ["--calibration-tokens", "6k", "--own-tokens", "6k", "--eval-tokens", "512", "--steps", "6"]
    main(["compress", "HuggingFaceTB/SmolLM2-135M-Instruct", "--keep", "90%", *shortened, "-o", str(tmp_path)])
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert 0.87 <= model.num_parameters() / 134_515_008 <= 0.90
    questions = ["What is the capital of France?", "Hello!", "Who are you?", "What is 2 plus 2?", "Thank you."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    tokenizer.padding_side = "left"
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    answers = model.generate(**inputs, max_new_tokens=100)[:, inputs["input_ids"].shape[1] :]
    assert "Paris" in tokenizer.decode(answers[0])
    assert (answers == tokenizer.eos_token_id).any(1).sum() >= 2


def test_a_model_that_the_hub_does_not_have_is_explained(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", "HuggingFaceTB/no-such-model"])
    assert "HuggingFaceTB/no-such-model is no folder here" in capsys.readouterr().err


def test_a_pruned_vit_loads_in_a_stock_pipeline_and_follows_the_original(tmp_path):
    data = pictures.table(tmp_path / "rows.parquet", ({"image": row["image"]} for row in pictures.rows("vit", 24)))
    shape = ["--num-attention-heads", "11", "--intermediate-size", "2816", "--no-repair", "--no-augment"]
    options = ["--method", "activation", "--data", str(data), "-o", str(tmp_path / "small")]
    main(["prune", "google/vit-base-patch16-224", *shape, *options])
    image = pictures.draw(random.Random(0))[0]
    original, small = (
        pipeline("image-classification", str(m))(image) for m in ("google/vit-base-patch16-224", tmp_path / "small")
    )
    assert {each["label"] for each in original} & {each["label"] for each in small}


def test_smolvlm_answers_about_an_image_as_in_stock_transformers(tmp_path):
    name, image = "HuggingFaceTB/SmolVLM-256M-Instruct", shown_scenes()[1].images[0].rgb()
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    model, question = AutoModelForImageTextToText.from_pretrained(name, dtype="float32"), "What color is the circle?"
    image.save(file := tmp_path / "shapes.png")
    answer = paredown.generate(model, question, processor=processor, image=file, max_new_tokens=12, dtype="float32")
    assert answer == chats.stock_answer(model, processor, image, question)
    assert "red" in answer.lower()
