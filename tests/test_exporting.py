"""Each format in its real runtime."""

import json
from types import SimpleNamespace

import chats
import families
import layouts
import numpy
import onnxruntime
import pictures
import pytest
import torch
import toys

import paredown
from paredown import ParedownError
from paredown.checkpoint.source import Source
from paredown.cli import main
from paredown.data.pictures import picture_of
from paredown.deploy import gguf, llama_cpp, tracing
from paredown.deploy.graphs import Graph
from paredown.models import CifarResNet, CifarResNetConfig
from paredown.recipes import read_recipe

QUIET = {"quiet": True, "device": "cpu", "dtype": "float32"}
FAST = toys.QUICK | {"speed": "off", "languages": "off", "needle": "off"}
needs_llama_cpp = pytest.mark.skipif(
    not (llama_cpp.program("llama-server") and (llama_cpp.home() / "gguf-py").is_dir()),
    reason=f"needs llama.cpp: run `{llama_cpp.GET}`",
)


def runner(file):
    """As a user would call it, with NumPy's arrays."""
    if file.suffix == ".pt2":
        module = torch.export.load(file).module()
        return lambda **inputs: {
            k: v.detach().numpy() for k, v in module(**{k: torch.tensor(v) for k, v in inputs.items()}).items()
        }
    session = onnxruntime.InferenceSession(file)
    names, taken = ([each.name for each in listed] for listed in (session.get_outputs(), session.get_inputs()))
    return lambda **inputs: dict(zip(names, session.run(None, {name: inputs[name] for name in taken}), strict=True))


class Decoder:
    def __init__(self, file, model, rows=1):
        config, self.run, self.length = model.config.get_text_config(), runner(file), 0
        empty = numpy.zeros((rows, config.num_key_value_heads, 0, config.head_dim), numpy.float32)
        self.past = {f"past_{side}_{n}": empty for n in range(config.num_hidden_layers) for side in ("key", "value")}

    def __call__(self, **inputs):
        rows, count = next(iter(inputs.values())).shape[:2]
        positions, self.length = numpy.arange(self.length, self.length + count), self.length + count
        inputs |= {
            "attention_mask": numpy.ones((rows, self.length), int),
            "position_ids": numpy.tile(positions, (rows, 1)),
        }
        outputs = self.run(**inputs, **self.past)
        self.past = {name: outputs[name.replace("past", "present")] for name in self.past}
        return outputs


@pytest.mark.parametrize("to", ["onnx", "pt2"])
def test_a_decoder_writes_the_same_tokens_with_its_cache(to, pruned, tokenizer, tmp_path, capsys):
    main(["export", str(pruned.output), "--to", to, "-o", str(tmp_path / f"small.{to}"), "--json", "--quiet"])
    found = json.loads(capsys.readouterr().out)["export"]
    assert {path.name for path in tmp_path.iterdir()} == found["files"].keys()
    ids = tokenizer("The cat hides in", return_tensors="pt").input_ids
    decoder, written = Decoder(tmp_path / f"small.{to}", pruned.model), [ids.numpy()]
    for _ in range(8):
        written.append(decoder(input_ids=written[-1])["logits"][:, -1:].argmax(-1))
    assert numpy.concatenate(written, 1).tolist() == pruned.model.generate(ids, max_new_tokens=8).tolist()
    assert (
        b'File "' not in (tmp_path / f"small.{to}").read_bytes()
        and b'File \\"' not in (tmp_path / f"small.{to}").read_bytes()
    )
    if to == "onnx":
        import onnx

        assert "com.microsoft" in {node.domain for node in onnx.load(tmp_path / "small.onnx").graph.node}
    with pytest.raises(ParedownError, match="already exists"):
        paredown.export(pruned, to=to, output=tmp_path / f"small.{to}")


@pytest.mark.parametrize(
    ("name", "to"),
    [("uneven vit", "onnx"), ("siglip", "onnx"), ("resnet", "onnx"), ("segmenter", "pt2"), ("blip pair", "pt2")],
)
def test_models_of_images_match_at_another_shape(name, to, tmp_path):
    if name == "resnet":
        model, readers = CifarResNet(CifarResNetConfig(depths=[1] * 3)).eval(), pictures.readers("vit")
    else:
        model, readers = pictures.make(name.removeprefix("uneven ")), pictures.readers(name)
    if name == "uneven vit":
        data = pictures.table(tmp_path / "rows.parquet", pictures.rows("vit", 60))
        model = paredown.prune(model, keep=0.5, uneven=True, effort="fast", data=data, **readers, **QUIET).model
    paredown.export(model, to=to, output=tmp_path / "out", **readers, **QUIET)
    inputs = {"pixel_values": torch.randn(5, *[2] * (name == "blip pair"), 3, 16, 16)}
    if "tokenizer" in readers:
        inputs |= {"input_ids": torch.randint(5, 30, (4 + (name != "siglip"), 12))}
        inputs |= {"attention_mask": torch.ones_like(inputs["input_ids"])}
    found, expected = (
        runner(tmp_path / f"out/model.{to}")(**{k: v.numpy() for k, v in inputs.items()}),
        model(**inputs | {"pixel_values": inputs["pixel_values"].flatten(0, -4)}),
    )
    for key, value in found.items():
        torch.testing.assert_close(torch.tensor(value), expected[key], atol=1e-3, rtol=1e-3)
    assert (tmp_path / "out/preprocessor_config.json").is_file()


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "bert"])
def test_other_families_are_exported(family, tokenizer, tmp_path):
    model = families.make(family)
    found = paredown.export(model, tokenizer=tokenizer, to="pt2", output=tmp_path / "a.pt2", **QUIET)["export"]
    assert found["graphs"]["a.pt2"]["error"] < 1e-4 and ("past_key_0" in found["graphs"]["a.pt2"]["inputs"]) == (
        family != "bert"
    )


@torch.no_grad()
def test_janus_answers_and_draws_in_onnx_runtime(tmp_path):
    source = Source(chats.save("janus", tmp_path / "in"))
    paredown.export(tmp_path / "in", to="onnx", output=tmp_path / "out", **QUIET)
    model, eye, folder = source.model, source.encoder(64), tmp_path / "out"
    part = SimpleNamespace(
        **{n: runner(folder / f"model-{n}.onnx") for n in ("tokens", "vision", "codes", "code_head", "picture")}
    )
    picture = picture_of(pictures.draw(pictures.random.Random(0))[0])
    request = picture, (("user", "what is it?"),)
    ids, decoder, answer = numpy.array([eye.request(*request)]), Decoder(folder / "model.onnx", model), []
    stream = part.tokens(input_ids=ids)["inputs_embeds"]
    stream[ids == model.config.image_token_id] = part.vision(pixel_values=eye.tiles(picture.rgb()).numpy())[
        "inputs_embeds"
    ][0]
    for _ in range(5):
        answer.append(decoder(inputs_embeds=stream)["logits"][:, -1:].argmax(-1))
        stream = part.tokens(input_ids=answer[-1])["inputs_embeds"]
    assert [each.item() for each in answer] == [
        step[0] for step in eye.task.steps(model, eye, [request], toys.CPU, 5, 0, 0)
    ]
    decoder, codes = Decoder(folder / "model.onnx", model, rows=2), []
    stream = part.tokens(input_ids=numpy.array(eye.orders((("user", "a red square"),))))["inputs_embeds"]
    for _ in range(16):
        guided, free = part.code_head(hidden_states=decoder(inputs_embeds=stream)["hidden_states"][:, -1])["logits"]
        codes.append((free + 5 * (guided - free)).argmax())
        stream = part.codes(codes=numpy.array([codes[-1:]] * 2))["inputs_embeds"]
    drawn = eye.task.draw(model, eye, ["a red square"], toys.CPU, 5, temperature=0)
    assert [codes] == drawn.tolist()
    torch.testing.assert_close(
        torch.tensor(part.picture(codes=drawn.numpy())["pixels"]),
        model.decode_image_tokens(drawn),
        atol=1e-3,
        rtol=1e-3,
    )


def test_a_graph_that_differs_is_not_delivered(tmp_path):
    class Fickle(torch.nn.Module):
        def forward(self, x):
            return {"y": x + torch.compiler.is_exporting()}

    with pytest.raises(ParedownError, match="differs from its source"):
        tracing.export_graph(Graph(Fickle(), [{"x": torch.ones(n)} for n in (2, 3)]), tmp_path / "a.pt2")


@needs_llama_cpp
def test_fewer_heads_and_a_trimmed_vocabulary_give_the_same_tokens_in_llama_cpp(source, data, tmp_path):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 3, "vocab_size": 300}
    result = paredown.prune(source, data=data, effort="fast", export="gguf", output=tmp_path, **shape, **FAST)
    assert "failure" not in result.record, result.record["failure"]
    found = result.record["export"]
    assert found["verified"] and found["same_tokens"] == found["tokens"]
    assert found["files"]["model.gguf"] == (tmp_path / "gguf/model.gguf").stat().st_size
    modelfile = (tmp_path / "gguf/Modelfile").read_text()
    assert modelfile.startswith('FROM "./model.gguf"') and 'PARAMETER stop "<|end|>"' in modelfile
    assert r'{{ .Content }}{{ "<|end|>\n<|start|>assistant\n" }}' in modelfile


@needs_llama_cpp
def test_a_quantized_file_is_run_too_and_its_fallbacks_are_counted(source, tmp_path):
    record = paredown.export(source, to="gguf", gguf_type="q4_k_m", output=tmp_path / "a.gguf", **QUIET)
    assert (
        record["export"]["gap"] < record["export"]["quantized"]["gap"] < 1 and "do not fit q4_k_m" in record["notes"][0]
    )
    assert (tmp_path / "a.gguf").stat().st_size < (source / "model.safetensors").stat().st_size / 3
    with pytest.raises(ParedownError, match="needs rows that are multiples of 32"):
        paredown.export(toys.make_llama(intermediate_size=100), to="gguf", gguf_type="q8_0", output=tmp_path / "b.gguf")


@needs_llama_cpp
def test_glms_rope_comes_through_and_a_wrong_one_would_be_refused(tokenizer, tmp_path, monkeypatch):
    rope = {"rope_type": "default", "rope_theta": 5.0, "partial_rotary_factor": 0.5}
    model = families.make("glm", rope_parameters=rope, initializer_range=0.3)
    folder = toys.save(model, toys.make_glm_tokenizer(), tmp_path / "in")
    assert (
        paredown.export(folder, to="gguf", gguf_type="f32", output=tmp_path / "a.gguf", **QUIET)["export"]["gap"] < 0.05
    )
    expected = gguf._as_expected

    def without_the_ratio(source, target):
        file = expected(source, target) / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"rope_ratio": 1}))
        return target

    monkeypatch.setattr(gguf, "_as_expected", without_the_ratio)
    with pytest.raises(ParedownError, match="predicts otherwise"):
        paredown.export(folder, to="gguf", gguf_type="f32", output=tmp_path / "b.gguf", **QUIET)
    assert {path.name for path in tmp_path.iterdir()} == {"in", "a.gguf", "Modelfile"}


@needs_llama_cpp
@pytest.mark.parametrize("name", ["internlm2", "gpt2"])
def test_internlms_tokenizer_and_a_narrow_gpt2_come_through(name, tokenizer, tmp_path):
    if name == "gpt2":
        toys.save(families.make("gpt2", n_inner=96), tokenizer, tmp_path / "in")
    else:
        layouts.make_internlm2(tmp_path / "in")
    record = paredown.export(tmp_path / "in", to="gguf", gguf_type="f32", output=tmp_path / "out", **QUIET)
    assert record["export"]["gap"] < 0.05 and ("no dynamic rope" in str(record["notes"])) == (name != "gpt2")
    assert "the tokenizer is the source's" in (tmp_path / "out/README.md").read_text()


def test_dynamic_rope_is_exported_within_its_context(tmp_path):
    layouts.make_internlm2(tmp_path / "in")
    assert (
        "right only up to" in paredown.export(tmp_path / "in", to="pt2", output=tmp_path / "a.pt2", **QUIET)["notes"][0]
    )


@needs_llama_cpp
def test_janus_keeps_its_understanding_only(tmp_path):
    record = paredown.export(
        chats.save("janus", tmp_path / "in"), to="gguf", gguf_type="f32", output=tmp_path / "out", **QUIET
    )
    assert "understanding only" in record["notes"][0] and "mmproj-model.gguf" in record["export"]["files"]
    assert record["export"]["gap"] < 0.05


@needs_llama_cpp
def test_without_the_runtime_the_file_is_called_unverified(source, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(llama_cpp, "program", lambda name: None)
    (tmp_path / "Modelfile").write_text("mine")
    main(["export", str(source), "--to", "gguf", "-o", str(tmp_path / "a.gguf")])
    assert "unverified" in capsys.readouterr().out and (tmp_path / "Modelfile").read_text() == "mine"
    assert (tmp_path / "a.Modelfile").is_file()


def test_what_llama_cpp_would_get_wrong_is_refused(source, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("PAREDOWN_LLAMA_CPP", str(tmp_path))
    pattern = families.make("gemma2", layer_types=["full_attention"] * families.make("gemma2").config.num_hidden_layers)
    for message, model in {
        "sliding window of 5": families.make("mistral"),
        "silently get others wrong": pattern,
        "exactly as wide as hidden_size": families.make("qwen2", head_dim=4),
        "is no language model": families.make("bert"),
    }.items():
        with pytest.raises(ParedownError, match=message):
            paredown.export(model, tokenizer=tokenizer, to="gguf", output=tmp_path / "a.gguf")
    with pytest.raises(ParedownError, match="Run: paredown get-llama-cpp"):
        paredown.compress(source, keep=0.5, export="gguf")


def test_a_failed_export_still_delivers_the_model(source, data, tmp_path, monkeypatch):
    monkeypatch.setattr(tracing, "_to_pt2", lambda graph, file: file.read_bytes())
    result = paredown.prune(source, keep=0.7, data=data, effort="fast", export="pt2", output=tmp_path, **FAST)
    assert "export to pt2 failed" in result.record["failure"] and not (tmp_path / "pt2").exists()
    assert "model.pt2" in (card := (tmp_path / "README.md").read_text()) and "run-" not in card
    assert paredown.load(tmp_path).num_parameters() == result.model.num_parameters()


@pytest.fixture
def hub(monkeypatch):
    class Hub:
        existing, created, uploaded = {"me/open": False, "me/used": True}, [], []

        def whoami(self):
            return {"name": "me"}

        def repo_exists(self, name):
            return name in self.existing

        def model_info(self, name):
            return SimpleNamespace(private=self.existing[name], siblings=[SimpleNamespace(rfilename="config.json")])

        def create_repo(self, name, private, exist_ok):
            self.created.append((name, private))
            return SimpleNamespace(repo_id=name)

        def upload_folder(self, repo_id, folder_path, ignore_patterns, delete_patterns):
            from huggingface_hub.utils import filter_repo_objects

            files = (path.relative_to(folder_path).as_posix() for path in folder_path.rglob("*") if path.is_file())
            self.uploaded += filter_repo_objects(files, ignore_patterns=ignore_patterns)

    monkeypatch.setattr("paredown.deploy.hub.HfApi", Hub)
    return Hub


def test_a_recipe_quantizes_exports_and_uploads_privately_without_the_report(source, data, hub, tmp_path):
    steps = "[{prune: {sparsity: 2:4, effort: fast}}, {quantize: {to: int8}}, {export: {to: pt2}}]"
    (recipe := tmp_path / "r.yaml").write_text(f"version: 1\nsteps: {steps}")
    for name, message in (("open", "me/open exists, and is public"), ("me/used", "already holds files")):
        with pytest.raises(ParedownError, match=message):
            paredown.run(recipe, model=source, data=data, output=tmp_path / "out", push_to_hub=name, **FAST)
    record = paredown.run(
        recipe, model=source, data=data, output=tmp_path / "out", push_to_hub="me/small", **FAST
    ).record
    assert (record["models"][-1]["quantization"], record["models"][-1]["sparsity"]) == ("int8", "2:4")
    assert hub.created == [("me/small", True)] and "push-to-hub" not in record["repeat"]
    assert {"model.safetensors", "README.md", "pt2/model.pt2"} <= set(hub.uploaded)
    assert not {"report.html", "paredown.json"} & set(hub.uploaded)


def test_a_recipes_pruning_suits_its_later_steps(tmp_path):
    (tmp_path / "r.yaml").write_text("version: 1\nsteps: [{prune: {keep: 50%}}, distill, {export: {to: gguf}}]")
    pruning, last = read_recipe(tmp_path / "r.yaml", "model", None, "out", {"gguf_type": "q4_k_m"}).steps
    assert (pruning.options.align, pruning.options.export, last.options.export) == (256, None, "gguf")
