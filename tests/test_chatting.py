import json
import random
import shlex
from functools import cache

import chats
import pictures
import pytest
import torch
import toys
from chats import NAMES
from PIL import Image

import paredown
from paredown import ParedownError
from paredown.checkpoint.source import Source
from paredown.cli import main
from paredown.commands.pictures import encoder_for
from paredown.data.image_files import read_scenes
from paredown.data.pictures import picture_of
from paredown.data.scenes import Scene
from paredown.evaluation.texts import holds_answer
from paredown.hardware import choose_hardware
from paredown.options import DistillOptions
from paredown.tasks.sight import Views

CPU = choose_hardware("cpu", "float32")
IMAGES = [pictures.draw(random.Random(seed))[0] for seed in range(8)]


def quick(name):
    return chats.QUICK | ({"feature_model": "none"} if name == "janus" else {})


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return pictures.table(tmp_path_factory.mktemp("data") / "squares.parquet", chats.rows(160))


@pytest.fixture(scope="module")
def taught(table, tmp_path_factory):
    """The folder of a model that names the squares' colours."""

    @cache
    def folder(name):
        settings = {
            "steps": 130,
            "learning_rate": 3e-3,
            "train_embeddings": "on",
            "processor": chats.make_processor(name),
        }
        output = tmp_path_factory.mktemp(name)
        return paredown.finetune(chats.make(name), data=table, output=output, **settings, **quick(name)).output

    return folder


def quality(record, model=-1):
    return next(iter(record["models"][model]["quality"].values()))


def talks_of(source, scene, **options):
    eye = encoder_for(source, 256, DistillOptions(**options))
    return [talk for talk in eye.encode([scene]) if not talk.draws]


@pytest.mark.parametrize(("name", "changes"), [*((name, {}) for name in NAMES), ("smolvlm", {"splits": True})])
def test_chats_that_share_an_image_get_the_logits_of_stock_transformers(name, changes):
    model, processor = chats.make(name), chats.make_processor(name, **changes)
    processor.use_default_system_prompt = name == "janus"
    source = Source(model, processor=processor)
    turns = [("what colour?", "red"), ("which side?", "the left", "and the first?", "same"), ("is it red?", "a square")]
    about = tuple(tuple(zip(("user", "assistant") * 2, chat, strict=False)) for chat in turns)
    images = [IMAGES[0], None, IMAGES[1].resize((12, 40))]
    scenes = [Scene((picture_of(image),) if image else (), chats=about) for image in images]
    (batch,) = source.task.batches([talk for scene in scenes for talk in talks_of(source, scene)], CPU)
    with torch.no_grad():
        found = source.task.head(source.model)(source.task.features(source.model, batch))
        expected, labels = [], []
        for image, chat in ((image, chat) for image in images for chat in turns):
            for turn in range(1, len(chat), 2):
                inputs = chats.stock_inputs(processor, image, *chat[:turn])
                start, answer = inputs["input_ids"].shape[1], processor.tokenizer.encode(f" {chat[turn]}")[1:]
                inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([answer])], 1)
                ends = name != "llava" or turn == len(chat) - 1  # its template has no end token between turns
                expected.append(model(**inputs | {"attention_mask": None}).logits[0, start - 1 :][: len(answer) + ends])
                labels += answer + [model.generation_config.eos_token_id] * ends
    assert batch.labels.tolist() == labels
    torch.testing.assert_close(found, torch.cat(expected), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_a_compressed_model_still_sees_and_answers_in_stock_transformers(name, taught, table, tmp_path, capsys):
    keep = "85%" if name == "janus" else "60%"  # most of that toy is its image tokenizer
    result = paredown.compress(taught(name), keep=keep, data=table, steps=20, output=tmp_path / "out", **quick(name))
    original, _, small = result.record["models"]
    assert small["parameters"] <= float(keep[:-1]) / 100 * original["parameters"]
    assert quality(result.record)["vqa_accuracy"] > 0.8 * quality(result.record, 0)["vqa_accuracy"] > 0.5
    assert quality(result.record).keys() >= {"cider", "bleu4", "rouge_l", "kl", "same_answer", "answer_overlap"}
    assert "vision features" in result.record["training"]["loss"]
    model, processor = chats.stock(result.output)
    assert model.num_parameters() == small["parameters"]
    answers = [chats.stock_answer(model, processor, image, "what colour?") for image in IMAGES]
    assert len(set(answers)) > 2
    IMAGES[3].save(file := tmp_path / "square.png")
    main(["generate", str(result.output), "what colour?", "--image", str(file), "--dtype", "float32"])
    assert capsys.readouterr().out == f"{answers[3]}\n"
    assert paredown.generate(result, "what colour?", image=IMAGES[4], dtype="float32") == answers[4]
    page = (result.output / "report.html").read_text()
    assert "What color is the circle?" in page
    assert "data:image/jpeg;base64," in page
    assert "which side?" not in page


@pytest.mark.parametrize("name", NAMES)
def test_every_axis_is_cut_and_repair_helps(name, taught, table):
    shape = {"hidden_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64}
    shape["tower"] = ["vision.intermediate_size=70", "vision.num_hidden_layers=2"]
    cut, repaired = (
        paredown.prune(taught(name), data=table, no_repair=plain, **shape, **quick(name)) for plain in (True, False)
    )
    config = repaired.model.config
    assert (config.text_config.hidden_size, config.vision_config.hidden_size) == (48, 32)
    assert repaired.record["models"][-1]["shape"]["vision_config.intermediate_size"] == 70
    for key in ("kl", "image_kl") if name == "janus" else ("kl",):
        assert quality(repaired.record)[key] < 0.5 * quality(cut.record)[key]


@pytest.mark.parametrize("name", NAMES)
def test_narrowing_a_stream_of_low_rank_changes_nothing(name, table):
    """The aligners and Janus's head must follow exactly: here half of their neurons are doubles."""
    model = chats.make(name)
    structure, basis = Source(model).structure, torch.linalg.qr(torch.randn(64, 24)).Q
    with torch.no_grad():
        for path, weight in structure.weights.items():
            tensor, axes = model.get_parameter(path), [axis[0][0] for axis in weight.axes]
            if "embed_tokens" in path:
                tensor.copy_(tensor @ basis @ basis.T)
            elif axes[:1] == ["hidden"] and "norm" not in path:
                tensor.copy_(basis @ basis.T @ tensor)
            elif axes[:1] in (["aligner"], ["code_aligner"], ["code_head"]):
                tensor[32:] = tensor[:32]
    processor = chats.make_processor(name)
    record = paredown.prune(model, processor=processor, data=table, hidden_size=48, **quick(name)).record
    assert max(value for key, value in quality(record).items() if key.endswith("kl")) < 0.01


def test_uneven_layers_and_a_trimmed_vocabulary(taught, table, tmp_path):
    uneven = paredown.prune(
        taught("janus"), keep="88%", uneven=True, data=table, output=tmp_path / "a", **quick("janus")
    )
    assert paredown.load(uneven.output).num_parameters() == uneven.record["models"][-1]["parameters"]
    assert quality(uneven.record)["vqa_accuracy"] > 0.6
    for name in ("smolvlm", "janus"):
        trimmed = paredown.prune(taught(name), vocab_size=352, data=table, output=tmp_path / name, **quick(name))
        models = [chats.stock(folder) for folder in (taught(name), trimmed.output)]
        assert len(models[1][1].tokenizer) == 352
        assert len({chats.stock_answer(*model, IMAGES[0], "what is it?") for model in models}) == 1
        again = paredown.distill(trimmed, teacher=taught(name), data=table, steps=1, **quick(name))
        assert quality(again.record, 1)["kl"] < 1e-5


def test_a_frozen_vision_tower_looks_at_each_image_once_and_stays_as_it_was(taught, table, monkeypatch):
    looked, states = [], Views.states

    def counting(views, model):
        looked.extend([] if views.sight else views.pictures)
        return states(views, model)

    student = paredown.prune(taught("smolvlm"), keep="60%", data=table, **chats.QUICK)
    monkeypatch.setattr(Views, "states", counting)
    result = paredown.distill(
        student, teacher=taught("smolvlm"), data=table, epochs=3, train_vision="off", hidden_weight=0, **chats.QUICK
    )
    assert 2 * 140 < len(looked) < 3 * 160
    assert result.record["training"]["cached_tokens"] > 0
    assert quality(result.record)["kl"] < quality(result.record, 1)["kl"]
    for (path, before), after in zip(student.model.named_parameters(), result.model.parameters(), strict=True):
        assert torch.equal(before, after) == any(part in path for part in ("vision_model", "embed_tokens", "lm_head"))
    pruned = paredown.compress(taught("smolvlm"), keep="60%", data=table, steps=2, train_vision="off", **chats.QUICK)
    assert quality(pruned.record, 1)["vqa_accuracy"] > 0.6


def test_hidden_states_attention_maps_adapters_and_a_bare_student(taught, table):
    bare = chats.make_config("llava", {"hidden_size": 32, "num_hidden_layers": 2})
    weights = {"hidden_weight": 1, "attention_weight": 1}
    result = paredown.distill(bare, teacher=taught("llava"), data=table, steps=25, **weights, **chats.QUICK)
    first, *_, last = result.record["training"]["history"]["losses"]
    terms = {
        "forward_kl",
        "vision features",
        "vision hidden_mse",
        "text hidden_mse",
        "vision attention",
        "text attention",
    }
    assert first.keys() == terms
    assert all(last[term] < first[term] for term in terms)
    adapted = paredown.distill(
        result, teacher=taught("llava"), data=table, steps=6, lora=4, easiest="50%", **chats.QUICK
    )
    assert adapted.record["training"]["history"]["kept_step"] > 0


def test_the_teachers_answers_replace_the_datas_and_no_prompt_holds_a_caption(tmp_path):
    source = Source(chats.make("smolvlm"), processor=chats.make_processor("smolvlm"))
    scene = Scene((picture_of(IMAGES[0]),), captions=("a secret caption",))
    (tmp_path / "asked.txt").write_text("which side?\n")
    (mixed,), (rewritten,) = (
        talks_of(source, scene, answers=answers, questions=str(tmp_path / "asked.txt"))
        for answers in ("data", "teacher")
    )
    assert [role for chat in mixed.chats for role, text in chat if "secret" in text] == ["assistant"]
    assert "secret" not in str(rewritten.chats)
    assert (("user", "which side?"),) in rewritten.chats


def test_image_splitting_is_off_on_a_cpu_and_the_output_says_so(table, tmp_path):
    folder = chats.save("smolvlm", tmp_path / "in", processor=chats.make_processor("smolvlm", splits=True))
    for asked, splits in (("auto", False), ("on", True)):
        settings = {"keep": "80%", "steps": 1, "image_splitting": asked, "output": tmp_path / asked}
        result = paredown.compress(folder, data=table, **settings, **chats.QUICK)
        assert chats.stock(result.output)[1].image_processor.do_image_splitting == splits
        assert any("Image splitting was turned off" in note for note in result.record["notes"]) != splits


@pytest.mark.parametrize("tower", ["clip_vision_model", "siglip_vision_model"])
def test_llava_loses_only_what_it_never_calls(tower, table, tmp_path):
    config = chats.make_config("llava").vision_config.to_diff_dict() | {"model_type": tower}
    model, processor = chats.make("llava", vision_config=config), chats.make_processor("llava")
    processor.num_additional_image_tokens = int(tower == "clip_vision_model")
    folder = chats.save("llava", tmp_path / "in", model, processor)
    result = paredown.prune(folder, keep="100%", data=table, output=tmp_path / "out", **chats.QUICK)
    assert result.record["models"][0]["parameters"] == model.num_parameters() > result.model.num_parameters()
    inputs = chats.stock_inputs(processor, IMAGES[0], "what colour?")
    torch.testing.assert_close(chats.stock(result.output)[0](**inputs).logits, model(**inputs).logits)


def test_chats_about_images_are_read_in_their_usual_layouts(tmp_path):
    IMAGES[0].save(tmp_path / "a.png")
    parts = [{"type": "image", "text": None}, {"type": "text", "text": "which side?"}]
    layouts = [
        {
            "image": "a.png",
            "conversations": [{"from": "human", "value": "which side?"}, {"from": "gpt", "value": "left"}],
        },
        {
            "images": ["a.png"],
            "messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "left"}],
        },
        {"images": ["a.png"], "texts": [{"user": "which side?", "assistant": "left", "source": "x"}]},
        {
            "messages": [
                {"role": "user", "content": [{"type": "image", "path": "a.png"}, parts[1]]},
                {"role": "gpt", "content": "left"},
            ]
        },
        {"image": None, "messages": [{"role": "user", "content": "which side?"}, {"role": "bot", "content": "left"}]},
    ]
    for number, row in enumerate(layouts):
        (file := tmp_path / f"{number}.json").write_text(json.dumps([row]))
        (scene,) = read_scenes(str(file), None, None, talks=True).documents
        assert (len(scene.images), scene.chats) == (number < 4, ((("user", "which side?"), ("assistant", "left")),))
    for row in ({"photo": "a.png", "caption": "a square"}, {"image_id": 7, "question": "what?", "answer": "red"}):
        file.write_text(json.dumps([row]))
        with pytest.raises(ParedownError, match="no column 'image'"):
            read_scenes(str(file), None, None, talks=True)


def test_two_sources_about_the_same_images_both_count_and_the_recorded_command_repeats_a_timed_run(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    toys.even_clock(monkeypatch)
    rows, turns = list(chats.rows(60)), [("system", "left"), ("user", "which side?"), ("assistant", "left")]
    pictures.table("a.parquet", ({"image": row["image"], "caption": row["caption"]} for row in rows))
    messages = [{"role": role, "content": content} for role, content in turns]
    pictures.table("b.parquet", ({"image": row["image"], "messages": messages} for row in rows))
    chats.save("smolvlm", tmp_path / "in")
    settings = {"keep": "80%", "max_time": 4, "train_vision": "off", "output": "first", **chats.QUICK}
    first = paredown.compress("in", data=["a.parquet", "b.parquet"], **settings)
    assert quality(first.record).keys() >= {"cider", "vqa_accuracy"}
    main([*shlex.split(first.record["repeat"])[1:], "--overwrite", "--quiet"])
    assert toys.same_weights(first.model, paredown.load("first"))


def test_a_short_answer_counts_within_the_first_sentence_only():
    assert holds_answer("There are two dogs.", ["2"]) == holds_answer(" The table, and a chair", ["chair, table"]) == 1
    assert holds_answer("It is reddish.", ["red"]) == holds_answer("It is blue. Or red.", ["red"]) == 0
    assert [holds_answer(text, ["Answer: A"]) for text in ("It is A.", "Answer: B", "A dog", "")] == [1, 0, 0, 0]


def test_eval_compares_models_of_different_families_and_can_show_the_data(taught, table, tmp_path):
    models = taught("smolvlm"), chats.save("llava", tmp_path / "random")
    record = paredown.evaluate(
        *models, data=table, eval_samples=12, show_data=True, output=tmp_path / "o", **chats.QUICK
    )
    assert quality(record, 0)["cider"] > 5 > 1 > quality(record)["cider"]
    assert quality(record)["same_answer"] == 0
    assert "which side?" in (tmp_path / "o/report.html").read_text()


def test_mistakes_are_named(table, source, tmp_path):
    folder = chats.save("smolvlm", tmp_path / "in")
    (tmp_path / "a.txt").write_text("a red square")
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    for message, options in {
        "cannot make its own data": {},
        "holds text.*needs images": {"data": tmp_path / "a.txt"},
        "--draw-share does not apply.*does not draw": {"data": table, "draw_share": 0.5},
        "upop is not for chat models": {"data": table, "method": "upop"},
        "needs a vision tower that learns": {"data": table, "vision_weight": 1, "train_vision": "off"},
        "cannot know the words": {"data": table, "answers": "teacher", "vocab_size": "auto"},
        "leaves no labels": {"data": table, "answers": "teacher", "hard_weight": 1},
    }.items():
        with pytest.raises(ParedownError, match=message):
            paredown.compress(folder, keep="70%", **options)
    with pytest.raises(ParedownError, match="different tokens of an image"):
        paredown.distill(chats.save("llava", tmp_path / "other"), teacher=folder, data=table)
    with pytest.raises(ParedownError, match="whole processor"):
        paredown.prune(chats.make("llava"), keep="70%", data=table, tokenizer=chats.make_tokenizer())
    with pytest.raises(ParedownError, match="is a gemma"):
        paredown.inspect(chats.make("llava", text={"model_type": "gemma", "head_dim": 16}))
    with pytest.raises(ParedownError, match=r"--output does not apply.*does not draw"):
        paredown.generate(folder, "a cat", output=tmp_path / "cat.png")
    with pytest.raises(ParedownError, match=r"--image does not apply.*reads no images"):
        paredown.generate(source, "what?", image=tmp_path / "a.png")
