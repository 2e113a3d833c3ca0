import json

import layouts
import pytest
import torch
import toys
import yaml
from toys import QUICK
from transformers import AutoModelForCausalLM, AutoTokenizer

import paredown
from paredown import ParedownError, recipes
from paredown.checkpoint.source import Source
from paredown.cli import main
from paredown.recipes.files import bundled

INTERNLM, GLM = "internlm2.5-1.8b-10-layers", "glm-4-9b-half"
SMALL = QUICK | {"own_tokens": None, "calibration_tokens": 2000, "steps": 8}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def recipe_file(folder, steps, **keys):
    (file := folder / "recipe.yaml").write_text(yaml.safe_dump({"version": 1, "steps": steps} | keys))
    return file


def test_the_internlm_recipe_runs_on_a_checkpoint_as_published(data, here):
    layouts.make_internlm2(here / "internlm", num_hidden_layers=24)
    record = paredown.run(INTERNLM, model="internlm", data=data, output="out", **SMALL).record
    model = AutoModelForCausalLM.from_pretrained("out")
    assert (type(model).__name__, len(model.model.layers)) == ("LlamaForCausalLM", 10)
    assert record["models"][-1]["perplexity"] < record["models"][0]["perplexity"]
    assert [step["command"] for step in (*record["steps"], record)] == ["prune", "finetune"]
    assert sorted(path.name for path in here.iterdir()) == ["internlm", "out"]
    assert not list((here / "out").glob("*.py"))


def test_the_progressive_recipe_runs(source, data, here):
    record = paredown.run("progressive", model=source, data=data, output="out", effort="fast", **QUICK).record
    tokens = [step["training"]["tokens"] for step in (*record["steps"][1:], record)]
    assert [count / tokens[-1] for count in tokens] == pytest.approx([0.3, 0.6, 1], abs=0.05)


def test_the_glm_recipe_runs_on_a_checkpoint_as_published(here):
    layouts.make_chatglm(here / "glm", num_hidden_layers=8)
    rows = ({"instruction": f"Say {text}", "response": text} for text in toys.sentences(600))
    (here / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    record = paredown.run(GLM, model="glm", data="chats.jsonl", output="out", **SMALL | {"seq_len": 128}).record
    original, pruned, recovered = record["models"]
    model = AutoModelForCausalLM.from_pretrained("out")
    assert model.config.model_type == "glm"
    assert model.num_parameters() <= 0.5 * original["parameters"]
    assert recovered["quality"]["chats.jsonl"]["kl"] < pruned["quality"]["chats.jsonl"]["kl"]
    chat = [{"role": "user", "content": "你好"}]
    assert AutoTokenizer.from_pretrained("out").apply_chat_template(chat) == Source(
        "glm"
    ).tokenizer.apply_chat_template(chat)


@pytest.mark.parametrize(
    ("make", "forward"),
    [(layouts.make_internlm2, layouts.internlm2_logits), (layouts.make_chatglm, layouts.chatglm_logits)],
)
@torch.no_grad()
def test_keeping_everything_converts_a_published_layout_to_a_stock_folder(make, forward, data, here):
    make(here / "source", torch_dtype="float32")
    paredown.prune("source", keep="100%", data=data, effort="fast", output="out", **QUICK)
    ids = toys.random_ids()
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained("out")(ids).logits, forward(here / "source", ids), atol=1e-4, rtol=1e-4
    )


def test_glm_learns_the_token_that_ends_its_answers_though_its_template_omits_it(here):
    layouts.make_chatglm(here / "glm")
    source = Source("glm")
    (sample,) = source.encoder(128).encode([(("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d"))])
    scored = [token for token, counts in zip(sample.ids, sample.scored, strict=True) if counts]
    assert source.tokenizer.decode(scored).split() == ["b<|user|>", "d<|user|>"]
    assert source.tokenizer.decode(source.encoder(128).prompt("Hi")) == "[gMASK]<sop>Hi"


@pytest.mark.parametrize(("name", "layout"), [(INTERNLM, "internlm2"), (GLM, "chatglm")])
def test_the_bundled_plans_are_legal_at_the_real_shapes(name, layout, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(layouts.PUBLISHED[layout]))
    options = yaml.safe_load(bundled()[name].read_text())["steps"][0]["prune"]
    found = paredown.inspect(tmp_path, **options)
    if layout == "internlm2":
        assert [shape["parameters"] for shape in found["candidates"]] == [1_008_248_832]
        return
    assert len(found["candidates"]) > 10
    for shape in found["candidates"]:
        assert 0.47 <= shape["parameters"] / found["parameters"] <= 0.5
        assert shape["hidden_size"] % 256 == 0 == shape["intermediate_size"] % 128
        assert shape["hidden_size"] == 128 * shape["num_attention_heads"]


def test_recipes_are_listed_and_copied_but_never_over_a_file(here, capsys):
    main(["run", "--list"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [
        GLM,
        INTERNLM,
        "janus-pro-7b-half",
        "progressive",
    ]
    main(["run", GLM, "--copy"])
    assert (here / f"{GLM}.yaml").read_bytes() == bundled()[GLM].read_bytes()
    with pytest.raises(SystemExit):
        main(["run", GLM, "--copy"])


def test_the_command_line_overrides_a_recipe(source, data, here, capsys):
    (here / "test.txt").write_text("\n".join(toys.sentences(50, seed=7)))
    steps = [
        {"prune": {"keep": "75%", "effort": "fast"}},
        {"eval": {"data": "test.txt"}},
        {"distill": {"tokens": "1B"}},
    ]
    file = recipe_file(here, steps, model="absent", data="absent.txt", output="elsewhere", options=QUICK)
    main(["run", str(file), "--model", str(source), "--data", str(data), "-o", "out", "--set", "steps=2", "--json"])
    record = json.loads(capsys.readouterr().out)
    assert record["training"]["history"]["steps"] == 2
    assert list(record["steps"][1]["models"][1]["quality"]) == ["test.txt"]
    assert sorted(path.name for path in here.iterdir()) == ["out", "recipe.yaml", "test.txt"]


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"distil": {}}, "step 2: There is no command 'distil'"),
        ({"distill": {"tokenz": 5}}, "step 2: .*'tokens'"),
        ({"finetune": {"data": "absent.txt"}}, "Step 2.*absent.txt does not exist"),
        ({"finetune": {"seq_len": 9999}}, "Step 2.*--seq-len 9999"),
        ({"prune": {"num_hidden_layers": 3}}, "Step 2.*more than the model's 2"),
        ({"distill": {"teacher": "./absent"}}, "Step 2.*absent"),
        ({"eval": {}}, "data` of its own"),
    ],
)
def test_a_mistake_in_any_step_is_found_before_the_first_runs(source, data, here, later, message, monkeypatch):
    monkeypatch.delattr("paredown.commands.work.Work.run")
    with pytest.raises(ParedownError, match=message):
        paredown.run(
            recipe_file(here, [{"prune": {"num_hidden_layers": 2}}, later], data=str(data)), model=source, output="out"
        )
    assert [path.name for path in here.iterdir()] == ["recipe.yaml"]


def test_a_finished_step_outlives_a_failure_of_the_next(source, data, here, monkeypatch):
    monkeypatch.delattr("paredown.distillation.recovery.fit")
    file = recipe_file(here, [{"prune": {"num_hidden_layers": 2}}, "distill"], options=QUICK)
    with pytest.raises(NameError) as caught:
        paredown.run(file, model=source, data=data, output="out")
    assert len(AutoModelForCausalLM.from_pretrained(caught.value.__notes__[-1].split(" in ")[1]).model.layers) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: [prune]", "version: 1"),
        ("version: 2\nsteps: [prune]", "later paredown"),
        ("version: 1\nstep: [prune]", "'steps'"),
        ("version: 1\nsteps:\n\t- prune", "line 3"),
        ("version: 1\nsteps:\n- prune: {keep: 50%, keep: 75%}", "keep is given twice"),
        ("version: 1\nsteps: [&a prune, *a]", "alias"),
        ("version: 1\nsteps: !!python/object/apply:os.getcwd []", "cannot be read"),
        ("version: 1\noptions: {seqlen: 8}\nsteps: [prune]", "'seqlen'"),
    ],
)
def test_a_faulty_file_is_explained(here, text, message):
    (here / "r.yaml").write_text(text)
    with pytest.raises(ParedownError, match=message):
        paredown.run("r.yaml", model="unused", output="out")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_means_what_it_says_however_it_was_saved(here, encoding):
    text = "version: 1\r\nsteps:\r\n- compress:\r\n    keep-layers: 010\r\n    for: transformers\r\n"
    text += "    learning-rate: 1e-4\r\n"
    (here / "r.yaml").write_bytes(text.encode(encoding))
    (step,) = recipes.read_recipe("r.yaml", "model", None, "out", {}).steps
    assert (step.options.keep_layers, step.options.for_, step.options.learning_rate) == ("10", "transformers", 1e-4)
