"""What a language model is examined in, besides perplexity. Each check is shown to pass and to fail."""

import json
import math
import random
import re
from types import SimpleNamespace

import families
import pytest
import torch
import toys
from toys import CPU, HOMES

import paredown
from paredown import ParedownError
from paredown.cli import main
from paredown.data import decoding
from paredown.data.choices import Question, read_choices
from paredown.data.quiz import QUIZ, is_in, is_right
from paredown.data.samples import Encoder
from paredown.evaluation import answers, cost, needle
from paredown.evaluation.choices import log_likelihoods
from paredown.evaluation.intervals import of_ratio, of_share
from paredown.progress import unwatched
from paredown.report.verdict import warnings

PLAIN = {"quiet": True, "device": "cpu", "dtype": "float32"}
BARE = PLAIN | {"speed": "off"}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def harness_files(tmp_path_factory):
    """Questions and texts, each also as a task of lm-eval's."""
    folder, rng = tmp_path_factory.mktemp("tasks"), random.Random(0)
    rows = []
    for animal in rng.choices(list(HOMES), k=200):
        homes = rng.sample([HOMES[animal], *rng.sample([h for h in HOMES.values() if h != HOMES[animal]], 3)], 4)
        choices = [f"The {animal} hides in the {home}" for home in homes]
        rows.append({"question": f"Day {rng.randrange(999)}?", "choices": choices, "label": homes.index(HOMES[animal])})
    texts = [{"text": " 猫在花园里。".join(toys.sentences(count, seed=count))} for count in (1, 4, 9, 30)]
    tasks = {
        "homes": (rows, {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}),
        "texts": (texts, {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}),
    }
    for name, (content, settings) in tasks.items():
        files = {
            "data_files": {"test": str(write_rows(folder / f"{name}.jsonl", content))},
            "cache_dir": str(folder / "c"),
        }
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(
            json.dumps(task | {"doc_to_text": "Question: {{question}}\nAnswer:"} | settings)
        )
    return folder


@pytest.fixture
def own_tasks(harness_files, monkeypatch):
    from lm_eval import tasks

    manager = tasks.TaskManager(include_path=str(harness_files), include_defaults=False)
    monkeypatch.setattr(tasks.TaskManager, "__init__", lambda self: vars(self).update(vars(manager)))


def test_accuracy_and_bits_per_byte_are_those_of_lm_eval(source, harness_files, own_tasks, capsys):
    files = [f"--data={harness_files / name}.jsonl" for name in ("homes", "texts")]
    flags = "--tasks homes,texts --windows rolling --seq-len 256 --speed off --dtype float32 --device cpu --json"
    main(["eval", str(source), *files, *flags.split()])
    record = json.loads(capsys.readouterr().out)
    quality = record["models"][0]["quality"]
    assert quality["homes.jsonl"] == pytest.approx(quality["homes"])
    assert quality["texts.jsonl"]["bits_per_byte"] == pytest.approx(quality["texts"]["bits_per_byte"], rel=1e-5)
    assert record["protocol"]["held_out"]["texts.jsonl"]["samples"] > record["protocol"]["held_out"]["texts"]["samples"]
    with pytest.raises(ParedownError, match="The nearest is homes"):
        paredown.evaluate(source, tasks="home", **BARE)


def test_a_model_that_knows_gets_the_questions_right_and_a_random_one_does_not(source, tokenizer, harness_files):
    record = paredown.evaluate(
        source, toys.make_llama(), tokenizer=tokenizer, tasks=harness_files / "homes.jsonl", **BARE
    )
    knowing, guessing = (model["quality"]["homes.jsonl"]["accuracy_norm"] for model in record["models"])
    assert knowing > 0.7 and 0.1 < guessing < 0.4
    assert "points below the first model's" in warnings(record)[0]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "glm4"])
@torch.no_grad()
def test_a_tree_of_choices_gives_each_its_own_likelihood(family, tokenizer):
    model = families.make(family)
    model.config.sliding_window = None if family != "gemma2" else model.config.sliding_window
    questions = [
        Question("Where?", ("The cat", "The cat hides", "The dog", "a"), 0),
        Question("The fox waits " * 30, ("in", "on day"), 1),
    ]
    found = log_likelihoods(model, Encoder(tokenizer, 64), questions, CPU, unwatched)
    longest = min(64, model.config.sliding_window or 64)
    for question, scores in zip(questions, found, strict=True):
        prompt = f"Question: {question.text}\nAnswer:"
        for choice, score in zip(question.choices, scores, strict=True):
            whole = tokenizer(f"{prompt} {choice}").input_ids
            count, ids = (
                min(longest, len(whole) - len(tokenizer(prompt).input_ids)),
                torch.tensor(whole[-longest - 1 :]),
            )
            each = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
            assert score == pytest.approx(each[-count:].sum().item(), abs=1e-3)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"Question": "q ", "choices": ["2", "1"], "label": 1.0}'),
        ("a.jsonl", '{"question": "q", "choices": {"text": ["2", "1"], "label": ["1", "2"]}, "answerKey": "2"}'),
        ("a.jsonl", '{"question": "q", "options": ["2", "1"], "answer": "B"}'),
        ("a.csv", "question;A;B;C;answer\nq;2;1;;B"),
        ("a.csv", 'question,choices,label\nq,"[""2"", ""1""]",1'),
    ],
)
def test_questions_are_read_in_their_usual_forms(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert read_choices(tmp_path / name, []) == [Question("q", ("2", "1"), 1)]


def test_a_bad_question_is_named(tmp_path):
    good = {"question": "q", "choices": ["a", "b"], "label": 0}
    for bad, message in ((good | {"label": 2}, "needs two choices"), ({"text": "q"}, "is no multiple-choice")):
        with pytest.raises(ParedownError, match=f"line 2 {message}"):
            read_choices(write_rows(tmp_path / "a.jsonl", [good, bad]), [])


def test_intervals_hold_the_truth_in_nineteen_of_twenty_cases():
    torch.manual_seed(0)
    counts = torch.randint(50, 100, (1000, 6)).double()
    sums = counts * (3 + torch.randn(1000, 6) / 2)  # the tokens of one sample err together
    held = [low < 3 < high for low, high in map(of_ratio, sums, counts)]
    assert 0.93 < sum(held) / 1000 < 0.97
    assert of_share(0.5, 100) == pytest.approx([0.4038, 0.5962], abs=1e-4) and of_share(0, 10)[1] > 0.25


def test_each_file_has_its_own_figures_and_more_text_narrows_them(source, data):
    short, long = (
        paredown.evaluate(source, data=data, seq_len=64, eval_tokens=n, **BARE)["models"][0] for n in (640, 10_000)
    )
    (low, high), (above, below) = (model["intervals"]["animals.txt"]["perplexity"] for model in (short, long))
    assert low < short["perplexity"] < high and above < long["perplexity"] < below and below - above < (high - low) / 2


def test_overlap_counts_the_characters_of_chinese_and_japanese():
    for reference, near in (
        ("今天天气很好我们去公园散步", "今天天气很好我们去海边散步"),
        ("きょうはとてもいいてんきですね", "きょうはとてもわるいてんきですね"),
    ):
        same, close, other = (answers.text_scores([text], [reference])[0] for text in (reference, near, "no"))
        assert same == pytest.approx({"answer_accuracy": 1, "rouge_l": 1, "bleu4": 1})
        assert close["answer_accuracy"] == 0 and 0.5 < close["bleu4"] < close["rouge_l"] < 1 and not any(other.values())
    texts, references = (
        ["So 3 + 1,197 is 1,200.", "It is 12.", "In Paris, I think."],
        ["A sum.\n#### 1200"] * 2 + ["Paris"],
    )
    assert answers.text_scores(texts, references)[0]["answer_accuracy"] == pytest.approx(2 / 3)


def test_answers_are_scored_against_the_references_and_endless_ones_are_counted(tokenizer, tmp_path):
    rows = [{"prompt": f"{animal}?", "response": home} for animal, home in HOMES.items()]
    path, model = write_rows(tmp_path / "chats.jsonl", rows), toys.make_llama()
    samples = Encoder(tokenizer, 64).encode([(("user", r["prompt"]), ("assistant", r["response"])) for r in rows])
    optimizer, batch = torch.optim.Adam(model.parameters(), 1e-2), toys.TASK.batches(samples, CPU)[0]
    for _ in range(120):
        torch.nn.functional.cross_entropy(model.lm_head(toys.TASK.features(model, batch)), batch.labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    stuck = toys.make_llama(initializer_range=0.001)
    record = paredown.evaluate(model, stuck, tokenizer=tokenizer, data=path, **BARE)
    keys = "answer_accuracy", "rouge_l", "looping", "unended"
    assert [[each["quality"]["chats.jsonl"][key] for key in keys] for each in record["models"]] == [
        [1, 1, 0, 0],
        [0, 0, 1, 1],
    ]
    assert "Answers that loop on chats.jsonl rose" in str(warnings(record))


def test_the_language_of_an_answer_is_known():
    texts = {
        "English": "The capital of Germany is Berlin.",
        "Chinese": "德国的首都是柏林。",
        "Japanese": "日本の首都は東京です。",
        "Korean": "수도는 서울입니다.",
        "German": "Die Hauptstadt ist Berlin.",
        "Spanish": "La capital es Madrid.",
    }
    assert texts.keys() == QUIZ.keys()
    assert all(is_in(language, text) == (language == own) for language in texts for own, text in texts.items())
    assert is_in("German", "Berlin.") and is_in("Japanese", "東京。") and not any(is_in(name, "") for name in texts)
    assert is_right("有7天", "七|7") and not is_right("17 or 70", "seven|7") and not is_right("A chrome one", "rome")
    assert not any(is_right(question, words) for pairs in QUIZ.values() for question, words in pairs.items())


@pytest.mark.parametrize("make", [toys.make_tokenizer, lambda: toys.make_tokenizer(template=None)])
def test_a_haystack_has_its_length_in_tokens_and_the_needle_at_its_depth(make):
    encoder = Encoder(tokenizer := make(), 4000)
    for length, depth in ((200, 0.5), (3000, 0), (3000, 0.25), (3000, 1)):
        ids, number = needle.haystack(encoder, length, depth)
        text = tokenizer.decode(ids)
        assert len(ids) == length - 12 and text.count(number) == 1 and text.endswith(" is")
        assert length < 1000 or abs(text.index(number) / len(text) - depth) < 0.05


def test_only_the_written_answer_counts_as_a_found_needle(tokenizer, monkeypatch):
    encoder, arguments = Encoder(tokenizer, 256), ([200, 256], [0, 1], CPU, unwatched)
    assert needle.find_needles(toys.make_llama(), encoder, *arguments)["found"] == [[False, False]] * 2

    def short_sighted(model, prompts, ends, limit):
        found = (re.findall(r"\d{5}|$", tokenizer.decode(prompt[-190:]))[0] or "0" for prompt in prompts)
        return ({row: token} for row, text in enumerate(found) for token in encoder.ids(text))

    monkeypatch.setattr(needle, "decode", short_sighted)
    result = needle.find_needles(None, encoder, *arguments)
    assert (result["found"], result["longest"]) == ([[True, True], [False, True]], 200)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_a_prompt_that_is_read_in_pieces_gives_the_same_tokens(family, monkeypatch):
    model, prompts, widths = families.make(family), [s.ids for s in toys.random_samples([100, 37])], []
    whole = decoding.complete(decoding.decode(model, prompts, (), 8))
    monkeypatch.setitem(decoding._PIECE, True, 16)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    assert decoding.complete(decoding.decode(model, prompts, (), 8)) == whole and max(widths) == 16


def test_models_take_turns_after_a_warm_up_and_their_costs_are_recorded(source, pruned, data, monkeypatch):
    order, rates = [], cost._rates
    monkeypatch.setattr(
        cost, "_rates", lambda model, *rest: order.append(model.num_parameters()) or rates(model, *rest)
    )
    large, small = paredown.evaluate(source, pruned, data=data, eval_tokens=200, **PLAIN)["models"]
    assert order == [large["parameters"], small["parameters"]] * 4
    assert large["disk_bytes"] == (source / "model.safetensors").stat().st_size
    assert large["kv_bytes_per_token"] == 2 * 4 * 2 * 8 * 4 and small["flops_per_token"] < large["flops_per_token"]
    assert large["speed"].keys() == {"prefill", "decode"} and large.keys() >= {"load_seconds", "peak_ram_bytes"}
    assert all(0 < each["least"] <= each["median"] <= each["most"] for each in small["speed"].values())


def test_peak_memory_sees_what_was_held():
    with cost._peak_memory(CPU) as found:
        held = torch.ones(25_000_000)
    assert 0.95 * held.nbytes < found["peak_ram_bytes"] < 1.5 * held.nbytes


def test_a_soak_shows_leaks_slowing_and_failures(monkeypatch):
    model, clock, leaked = toys.make_llama(num_hidden_layers=1), SimpleNamespace(now=0.0), []
    monkeypatch.setattr(cost, "time", SimpleNamespace(monotonic=lambda: clock.now))
    tick = model.register_forward_pre_hook(lambda *_: setattr(clock, "now", clock.now + 1 / 32))
    steady = cost.soak(model, 7, CPU, unwatched)
    assert (steady["batches"], steady["failures"], steady["slowdown"], steady["tokens_per_second"]) == (7, 0, 0, 256)

    def worsen(*_):
        leaked.append(torch.ones(250_000))
        clock.now += len(leaked) / 3000

    with model.register_forward_pre_hook(worsen):
        worn = cost.soak(model, 12, CPU, unwatched)
    assert worn["slowdown"] > 0.2 and worn["memory_growth_bytes"] > 50e6 > steady["memory_growth_bytes"]
    model.model.norm.weight.data[0] = math.nan
    assert cost.soak(model, 0.05, CPU, unwatched) == {
        "batches": 3,
        "failures": 3,
        "errors": ["its predictions were not finite"],
    }
    tick.remove()


def test_mistakes_are_named(source, data):
    for message, options in {
        "--needle takes lengths from 128 to the model's context of 256": {"needle": "1k"},
        "--needle soon is not a positive count": {"needle": "soon"},
        "--shots is for lm-eval": {"shots": 2},
        "For text, give --eval-tokens": {"eval_samples": 5},
        "is no multiple-choice question": {"tasks": data},
    }.items():
        with pytest.raises(ParedownError, match=message):
            paredown.evaluate(source, data=data, **options, **BARE)


@pytest.mark.hub
def test_smollm2_finds_the_needle_at_a_thousand_tokens(data):
    record = paredown.evaluate(
        "HuggingFaceTB/SmolLM2-135M-Instruct", data=data, eval_tokens=64, needle=1000, speed="off", quiet=True
    )
    assert record["models"][0]["needle"]["longest"] == 1000


def test_one_check_that_fails_costs_no_other(source, data, monkeypatch, tmp_path, capsys):
    def exhausted(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr("paredown.commands.measuring.find_needles", exhausted)
    with pytest.raises(SystemExit) as stop:
        main(
            ["eval", str(source), str(source), f"--data={data}", "--eval-tokens=200", f"--output={tmp_path}", "--json"]
        )
    record = json.loads(capsys.readouterr().out)
    assert stop.value.code == 1 and "needle failed: no room" in (tmp_path / "report.html").read_text()
    assert all(model.keys() >= {"perplexity", "languages", "speed"} for model in record["models"])
