"""Image classifiers that are held whole: without data, with it, and made smaller."""

import json
import math

import pictures
import pytest
import torch
import toys
import transformers
from pictures import COLOURS, QUICK, SIDE
from safetensors.torch import load_model, save_file
from torch import nn

import paredown
from paredown import ParedownError
from paredown.checkpoint.source import Source
from paredown.classifiers import dafl, replay
from paredown.classifiers.images import Pool
from paredown.classifiers.objective import Teaching
from paredown.classifiers.subject import POOLED, Seen, Subject, _Moments
from paredown.classifiers.supply import coverage
from paredown.cli import main
from paredown.hardware import choose_hardware
from paredown.models import CifarResNet, CifarResNetConfig
from paredown.training.optimizers import Muon

CLASSES = {"id2label": dict(enumerate(COLOURS))}
SMALL = {"batch_size": 16, **QUICK}
SHAPE = (3, SIDE, SIDE)


def save(model, folder):
    model.save_pretrained(folder)
    pictures.make_processor().save_pretrained(folder)
    return folder


def resnet(depths=(3, 3), **changes):
    torch.manual_seed(0)
    settings = {"depths": list(depths), "hidden_sizes": [16, 32], "embedding_size": 16, "layer_type": "basic"}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**settings | CLASSES | changes)).eval()


class Plain(nn.Module):
    """As people write them: it flattens with view, shares one ReLU, and drops out."""

    def __init__(self, width=8, classes=6, softmax=False):
        super().__init__()
        self.conv, self.relu, self.drop = nn.Conv2d(3, width, 3, 2, 1), nn.ReLU(inplace=True), nn.Dropout(0.1)
        self.hidden, self.head, self.softmax = nn.Linear(width * 64, 16), nn.Linear(16, classes), softmax

    def forward(self, x):
        scores = self.head(self.drop(self.relu(self.hidden(self.relu(self.conv(x)).view(len(x), -1)))))
        return scores.softmax(1) if self.softmax else scores


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    return [
        pictures.table(folder / f"{name}.parquet", pictures.rows("vit", 300, seed))
        for seed, name in enumerate(["train", "test"])
    ]


@pytest.fixture(scope="module")
def teacher(tables, tmp_path_factory):
    torch.manual_seed(0)
    model = CifarResNet(CifarResNetConfig(depths=[3, 3], hidden_sizes=[8, 16], **CLASSES))
    folder = tmp_path_factory.mktemp("teacher") / "teacher"
    result = paredown.finetune(
        model, processor=pictures.make_processor(), data=tables[0], steps=150, output=folder, **SMALL
    )
    assert accuracy(result) > 0.9
    return folder


def accuracy(result, model=-1):
    return result.record["models"][model]["accuracy"]


def same(one, other):
    return all(torch.equal(tensor, other.state_dict()[name]) for name, tensor in one.state_dict().items())


def test_a_student_learns_without_data_and_real_images_only_report(teacher, tables, tmp_path):
    settings = {"teacher": teacher, "steps": 64, **SMALL}
    measured = paredown.distill("lenet5", eval_data=tables[1], **settings)
    assert accuracy(measured, 1) < 0.4 < 0.8 < accuracy(measured)
    assert measured.model.config.id2label == CLASSES["id2label"] and measured.model.config.image_size == SIDE
    assert measured.record["generated"]["coverage"] == 1 and "failure" not in measured.record
    blind = paredown.distill("lenet5", output=tmp_path / "out", **settings)
    assert same(measured.model, paredown.load(tmp_path / "out"))
    assert all("quality" not in model for model in blind.record["models"])
    page = (tmp_path / "out/report.html").read_text()
    assert "real accuracy is unknown" in page and "privacy" in page
    assert [row["class"] for row in blind.record["generated"]["samples"]] == COLOURS
    assert all(row["image"] in page for row in blind.record["generated"]["samples"])
    assert all(rows[0] in page for rows in blind.record["filters"].values())


def test_the_published_losses_are_those_of_the_paper():
    logits, features = torch.tensor([[2.0, 0.0], [0.0, 1.0]]), torch.tensor([[1.0, -3.0], [0.0, 4.0]])
    weights = dafl.Settings(2, 5, 0.1, 0, 0, 0, 0, None)
    losses = dafl.published_losses(Seen(logits, {POOLED: features}), logits.argmax(1), weights)
    first, second = 1 / (1 + math.exp(-2)), 1 / (1 + math.exp(-1))
    mean = (first + 1 - second) / 2
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(
        {
            "generator one-hot": -math.log(first) - math.log(second),
            "generator activation": -0.2,
            "generator balance": 5 * (mean * math.log10(mean) + (1 - mean) * math.log10(1 - mean)),
        }
    )


@pytest.mark.filterwarnings("ignore:The generator collapsed")
@pytest.mark.parametrize(
    ("options", "terms"),
    [
        ({"method": "dafl"}, "one-hot activation balance forward_kl"),
        ({"method": "dafl", "activation_weight": 0, "hidden_weight": 1}, "one-hot balance forward_kl hidden_mse"),
        ({"method": "dafl", "activation_weight": 0, "balance_weight": 0, "one_hot_weight": 0}, "forward_kl"),
        ({"method": "noise", "hidden_loss": "hint", "loss": "jsd"}, "jsd hidden_hint"),
        (
            {"disagreement_weight": 1, "hidden_loss": "cosine"},
            "one-hot statistics disagreement forward_kl hidden_cosine",
        ),
        ({"statistics_weight": 0, "soft_weight": 0, "hidden_weight": 1, "dtype": "bfloat16"}, "one-hot hidden_mse"),
    ],
)
def test_each_loss_can_be_switched(teacher, options, terms):
    result = paredown.distill("resnet8", teacher=teacher, steps=2, **SMALL | options)
    losses = result.record["training"]["history"]["losses"][-1]
    assert " ".join(name.removeprefix("generator ") for name in losses) == terms


def test_a_collapse_is_a_failure_whose_report_is_still_written(teacher, tmp_path, capsys):
    flags = "--method dafl --balance-weight 0 --one-hot-weight 10 --batch-size 8 --steps 80 --quiet"
    with pytest.raises(SystemExit) as stop, pytest.warns(UserWarning, match="collapsed"):
        main(["distill", "lenet5", "--teacher", str(teacher), "-o", str(tmp_path / "out"), *flags.split()])
    assert stop.value.code == 1 and "The generator collapsed" in capsys.readouterr().err
    assert all(
        "The generator collapsed" in (tmp_path / "out" / name).read_text() for name in ("report.html", "README.md")
    )


def test_coverage_allows_for_few_images_of_many_classes():
    assert coverage(torch.tensor([50.0, 50, 1, 0])) == pytest.approx(0.5)
    assert coverage(torch.randint(1000, [200]).bincount(minlength=1000).float()) > 0.9
    assert coverage(torch.randint(20, [200]).bincount(minlength=1000).float()) < 0.2


def subject(folder):
    source, hardware = Source(folder), choose_hardware("cpu", "float32")
    return Subject(hardware.place(source.model), source.pixels, hardware)


def test_missing_classes_are_asked_for_more_often_and_more_firmly(teacher):
    model = subject(teacher)
    supply = replay.Replay(model, None, replay.Settings.of(model, None, 64), Pool(200, SHAPE))
    supply.balance.copy_(torch.tensor([100, 100, 100, 0, 0, 0]))
    torch.manual_seed(0)
    supply(0, "generator")
    assert (supply.wanted >= 3).float().mean() > 0.7
    assert supply.memory == {"urgency": 2, "corrections": 1}


def test_the_fast_moments_have_the_gradient_of_the_plain_ones():
    maps, weights = (3 * torch.randn(4, 5, 6, 6) + 1).requires_grad_(), torch.randn(2, 5)
    plain = torch.stack([maps.mean((0, 2, 3)), maps.var((0, 2, 3), correction=0)])
    fast = torch.stack(_Moments.apply(maps))
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad((each * weights).sum(), maps) for each in (fast, plain)))


def test_muon_moves_a_convolution_as_torch_moves_its_matrix():
    torch.manual_seed(0)
    ours = torch.zeros(8, 4, 3, 3).to(memory_format=torch.channels_last)
    theirs = torch.zeros(8, 36)
    optimizers = (
        Muon([ours], 0.1, [0], 0.1),
        torch.optim.Muon([theirs], 0.1, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(3, 8, 4, 3, 3):
        ours.grad, theirs.grad = gradient.clone(), gradient.flatten(1)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours.flatten(1) - theirs).norm() < 0.03 * theirs.norm()


def test_trained_weights_are_told_from_random_ones(teacher, tmp_path):
    assert subject(save(resnet(), tmp_path)).looks_random
    assert not subject(teacher).looks_random


@pytest.mark.parametrize("softmax", [False, True])
def test_any_module_can_teach_and_learn(tables, tmp_path, softmax):
    torch.manual_seed(0)
    inputs = {"input_shape": SHAPE, "mean": 0.5, "std": 0.5}
    teacher = paredown.finetune(Plain(softmax=softmax), data=tables[0], steps=150, **inputs, **SMALL).model
    student = Plain(width=4)
    before = {name: tensor.clone() for name, tensor in student.state_dict().items()}
    result = paredown.distill(
        student, teacher=teacher, eval_data=tables[1], steps=96, output=tmp_path / "out", **inputs, **SMALL
    )
    assert type(result.model) is Plain and accuracy(result) > 0.7
    assert all(torch.equal(tensor, before[name]) for name, tensor in student.state_dict().items())
    load_model(student, tmp_path / "out/model.safetensors")
    assert same(student, result.model)
    assert paredown.evaluate(result, data=tables[1], **inputs, **QUICK)["models"][0]["accuracy"] == accuracy(result)
    with pytest.raises(ParedownError, match="weights of a Plain"):
        paredown.load(tmp_path / "out")


@pytest.mark.filterwarnings("ignore:The generator collapsed")
@pytest.mark.parametrize("student", ["same", "lenet5-half"])
def test_a_guessed_normalisation_is_not_saved(student, tmp_path):
    teacher = Plain()
    result = paredown.distill(student, teacher=teacher, input_shape=SHAPE, steps=2, output=tmp_path / "o", **SMALL)
    assert result.processor is None and not (tmp_path / "o/preprocessor_config.json").exists()
    assert student != "same" or (result.model.head.weight - teacher.head.weight).abs().mean() > 0.05


@pytest.mark.filterwarnings("ignore:The generator collapsed")
@pytest.mark.parametrize("student", ["same", "vit config", "vit", "resnet", "swin config"])
def test_every_student_takes_the_teachers_labels_and_inputs(teacher, student, tmp_path):
    other = {"id2label": {0: "x", 1: "y"}}
    swin = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2, "patch_size": 2}
    given = {
        "vit config": lambda: pictures.make("vit", image_size=32, **other).config,
        "vit": lambda: save(pictures.make("vit", **other), tmp_path / "in"),
        "resnet": lambda: save(resnet(**other), tmp_path / "in"),
        "swin config": lambda: transformers.SwinConfig(**swin),
    }.get(student, lambda: student)()
    result = paredown.distill(given, teacher=teacher, steps=2, learning_rate=1e-4, output=tmp_path / "out", **SMALL)
    load = paredown.load if student == "same" else transformers.AutoModelForImageClassification.from_pretrained
    model = load(tmp_path / "out")
    assert model.config.id2label == CLASSES["id2label"] and model(torch.zeros(1, *SHAPE)).logits.shape == (1, 6)
    assert Source(tmp_path / "out").pixels.shape == SHAPE and "Evaluation failed" not in str(result.record["notes"])
    if student == "resnet":
        stems = (each.resnet.embedder.embedder.convolution.weight for each in (model, resnet(**other)))
        torch.testing.assert_close(*stems, atol=0.02, rtol=0)


@pytest.mark.parametrize("memory", [None, "100kB"])
def test_with_data_it_is_ordinary_distillation_even_if_the_images_do_not_fit(teacher, tables, memory):
    result = paredown.distill(
        "lenet5", teacher=teacher, data=tables[0], epochs=8, hard_weight=0.5, max_memory=memory, **SMALL
    )
    assert accuracy(result) > 0.8 and "generated" not in result.record
    assert result.record["training"]["history"]["steps"] == math.ceil(8 * 270 / 16)


def test_the_best_step_comes_back_with_the_statistics_of_its_batch_norms(teacher, tables):
    result = paredown.distill("resnet8", teacher=teacher, data=tables[0], steps=3, learning_rate=1e3, **SMALL)
    assert result.record["training"]["history"]["kept_step"] == 0
    assert not result.model.bn1.running_mean.any()


def test_compress_drops_the_blocks_that_do_least_and_recovers(teacher, tables, tmp_path):
    model = paredown.load(teacher)
    idle = CifarResNet(CifarResNetConfig(depths=[3, 4], hidden_sizes=[8, 16], **CLASSES)).eval()
    idle.load_state_dict({k.replace("layer2.2", "layer2.3"): v for k, v in model.state_dict().items()}, strict=False)
    idle.layer2[2].bn2.weight.data.zero_()
    pruned = paredown.prune(save(idle, tmp_path / "idle"), keep=model.num_parameters(), **QUICK)
    assert pruned.record["stages"][1] == {"blocks": 4, "kept": [0, 1, 3]} and same(pruned.model, model)
    result = paredown.compress(teacher, keep="50%", steps=32, eval_data=tables[1], **SMALL)
    assert result.model.num_parameters() <= model.num_parameters() / 2
    _, cut, recovered = (each["quality"]["test.parquet"] for each in result.record["models"])
    assert recovered["kl"] < cut["kl"] and recovered["accuracy"] > 0.8


@pytest.mark.filterwarnings("ignore:The generator collapsed")
@pytest.mark.parametrize(("keep", "kind"), [(0.6, "basic"), (0.8, "bottleneck"), (0.1, "basic"), (0.5, "convnext")])
def test_a_smaller_resnet_is_a_stock_one(keep, kind, tmp_path):
    convnext = transformers.ConvNextConfig(num_stages=2, depths=[3, 3], hidden_sizes=[16, 32], **CLASSES)
    model = transformers.ConvNextForImageClassification(convnext) if kind == "convnext" else resnet(layer_type=kind)
    paredown.compress(save(model, tmp_path / "in"), keep=keep, steps=1, output=tmp_path / "out", **SMALL)
    small = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "out")
    assert 0.8 * keep < small.num_parameters() / model.num_parameters() <= keep
    assert (small.config.hidden_sizes != [16, 32]) == (keep == 0.1)


def test_a_vit_is_pruned_and_recovered_on_generated_images(tables, tmp_path):
    source = pictures.save("vit", tmp_path / "vit")
    results = [paredown.compress(source, keep="70%", steps=8, eval_data=data, **QUICK) for data in (None, tables[1])]
    assert (
        "real accuracy is unknown" in str(results[0].record["notes"])
        and "accuracy" not in results[0].record["models"][-1]
    )
    assert "accuracy" in results[1].record["models"][-1] and same(*(result.model for result in results))
    assert results[0].record["generated"]["samples"]


@pytest.mark.filterwarnings("ignore:The generator collapsed")
@pytest.mark.parametrize("kind", ["replay", "dafl", "data"])
def test_a_resumed_run_and_a_repeated_one_give_the_same_weights(teacher, tables, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(teacher.parent)
    toys.even_clock(monkeypatch)
    options = {"teacher": "teacher", **SMALL} | ({"data": tables[0]} if kind == "data" else {"method": kind})
    timed = paredown.distill("resnet8", max_time=6, output=tmp_path / "timed", **options)
    steps = timed.record["training"]["history"]["steps"]
    assert f"--steps {steps}" in timed.record["repeat"] and steps > 18
    after_step = Teaching.after_step

    def interrupted(self, step, steps):
        after_step(self, step, steps)
        if step == 18:
            raise KeyboardInterrupt

    options |= {"steps": steps, "warmup_steps": 10, "save_every": 17, "output": tmp_path / "resumed"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Teaching, "after_step", interrupted)
        paredown.distill("resnet8", **options)
    made = []
    monkeypatch.setattr(Teaching, "after_step", lambda self, *steps: made.append(after_step(self, *steps)))
    assert same(timed.model, paredown.distill("resnet8", resume=True, **options).model)
    assert len(made) == steps - 17 and "--warmup-steps 10" in timed.record["repeat"]


def test_published_cifar_weights_open_as_a_file(tmp_path):
    model = CifarResNet(CifarResNetConfig(depths=[2, 2, 2], num_labels=10)).eval()
    tensors = {name: tensor for name, tensor in model.state_dict().items() if "tracked" not in name}
    save_file(tensors, tmp_path / "a.safetensors")
    torch.save({"best_prec1": 91.0, "state_dict": {f"module.{k}": v for k, v in tensors.items()}}, tmp_path / "b.th")
    assert all(same(model, paredown.load(tmp_path / name)) for name in ("a.safetensors", "b.th"))
    save_file({"weight": torch.zeros(1)}, tmp_path / "c.safetensors")
    with pytest.raises(ParedownError, match="not those of a CIFAR ResNet"):
        paredown.load(tmp_path / "c.safetensors")


@pytest.mark.filterwarnings("ignore:The generator collapsed")
def test_timm_models_teach_learn_and_shrink(teacher, tmp_path):
    timm = pytest.importorskip("timm")
    inputs = {
        "input_size": [3, 32, 32],
        "crop_pct": 0.8,
        "mean": [0.4] * 3,
        "std": [0.3] * 3,
        "interpolation": "bicubic",
    }
    model = timm.create_model("resnet18", num_classes=6, channels=[8, 8, 16, 16], pretrained_cfg_overlay=inputs)
    timm.models.save_for_hf(model, str(tmp_path / "in"), safe_serialization=True)
    picture = pictures.draw(pictures.random.Random(0))[0]
    theirs = timm.data.create_transform(**timm.data.resolve_data_config(inputs))(picture)
    torch.testing.assert_close(
        Source(tmp_path / "in").processor(picture, return_tensors="pt").pixel_values[0], theirs, atol=0.3, rtol=0
    )
    small = paredown.compress(tmp_path / "in", keep="70%", steps=1, output=tmp_path / "small", **SMALL)
    reloaded = timm.create_model(f"local-dir:{tmp_path / 'small'}", pretrained=True)
    assert same(reloaded, small.model.timm_model) and small.model.num_parameters() <= 0.7 * sum(
        p.numel() for p in model.parameters()
    )
    assert paredown.distill("lenet5", teacher=tmp_path / "in", steps=1, **SMALL).processor.crop_size.height == 32
    paredown.distill(tmp_path / "in", teacher=teacher, steps=1, output=tmp_path / "student", **SMALL)
    written = json.loads((tmp_path / "student/config.json").read_text())
    assert written["label_names"] == COLOURS and written["pretrained_cfg"]["input_size"] == list(SHAPE)
    assert written["pretrained_cfg"]["mean"] == pytest.approx([0.5] * 3)


def test_a_recipe_gives_each_step_the_method_that_it_knows(teacher, tmp_path):
    steps = "[{prune: {keep: 60%}}, {distill: {steps: 2, batch_size: 8}}]"
    (tmp_path / "r.yaml").write_text(f"version: 1\noptions: {{method: noise}}\nsteps: {steps}")
    record = paredown.run(tmp_path / "r.yaml", model=teacher, output=tmp_path / "out", **QUICK).record
    assert record["generated"]["method"] == "noise" and record["steps"][0]["options"]["method"] == "obs"


def test_mistakes_are_named(teacher, tables, source, tmp_path):
    swin = transformers.SwinForImageClassification(transformers.SwinConfig(embed_dim=6, depths=[1], num_heads=[1]))
    module = {"teacher": Plain(), "input_shape": SHAPE}
    for message, options in {
        "--hard-weight needs --data": {"hard_weight": 1},
        "--method is for a run without --data": {"method": "dafl", "data": tables[0]},
        "--latent-size does not go with --method replay": {"latent_size": 8},
        "--lora does not apply": {"lora": 4},
        "give input_shape=": {"teacher": Plain()},
        "cannot take inputs of the shape": module | {"input_shape": (3, 20, 20)},
        "give mean= and std=": module | {"eval_data": tables[1]},
        "Give both mean= and std=": module | {"mean": 0.5},
        "Give models of one task": {"teacher": source},
    }.items():
        with pytest.raises(ParedownError, match=message):
            paredown.distill("lenet5", **{"teacher": teacher} | options, **QUICK)
    for message, run in {
        "gives 3 scores": lambda: paredown.distill(Plain(classes=3), teacher=teacher, **QUICK),
        "is for an image classifier": lambda: paredown.distill(source, teacher=source, method="dafl", **QUICK),
        "cannot choose a smaller swin": lambda: paredown.compress(save(swin, tmp_path), keep=0.5, **QUICK),
        "No size was given": lambda: paredown.compress(teacher, **QUICK),
        "learn anew. Use compress": lambda: paredown.prune(teacher, keep=0.1, **QUICK),
        "cannot make its own data": lambda: paredown.finetune("lenet5", **QUICK),
    }.items():
        with pytest.raises(ParedownError, match=message):
            run()


def test_inspect_shows_an_opaque_model(teacher, capsys):
    main(["inspect", str(teacher), "--keep", "50%"])
    assert f"{paredown.load(teacher).num_parameters():,} parameters" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:The generator collapsed")
def test_a_teacher_in_half_precision_gives_such_a_student(teacher, tables):
    result = paredown.distill(
        "resnet8", teacher=paredown.load(teacher, dtype="bfloat16"), eval_data=tables[1], steps=2, **SMALL
    )
    assert result.model.dtype == torch.bfloat16 and accuracy(result, 0) > 0.9
