import json
import math

import pictures
import pytest
import torch
from pictures import QUICK

import paredown
from paredown import ParedownError
from paredown.assembly import assemble
from paredown.checkpoint.source import Source
from paredown.commands.searching import MaskedLearning
from paredown.data.scenes import to_scene
from paredown.hardware import choose_hardware
from paredown.options import PruneOptions, TrainOptions, build
from paredown.pruning.upop import Masks
from paredown.surgery import cut
from paredown.taps import tap

CPU = choose_hardware("cpu", "float32")


def masks_of(name="blip questions", **options):
    source = Source(pictures.make(name), **pictures.readers(name))
    return source, Masks(source.structure, build(PruneOptions, {"method": "upop", "keep": "60%"} | options), 4)


def batches_of(source, name):
    scenes = [to_scene(row, None, "", None) for row in pictures.rows(name, 4)]
    return source.task.batches(source.encoder(12).encode(scenes), CPU)


def kept(masks, chosen):
    return {(m.tower.name, m.block, m.branch.name): int((~chosen[m.entries]).sum()) / m.size for m in masks.all}


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upop")
    data = pictures.table(folder / "rows.parquet", pictures.rows("vit", 80))
    return {"model": pictures.save("vit", folder / "vit"), "data": data, "method": "upop", "keep": "50%"} | QUICK


@pytest.mark.parametrize("name", pictures.MODELS)
@torch.no_grad()
def test_the_cut_model_equals_the_masked_one_and_has_the_size(name):
    source, masks = masks_of(name)
    structure, model, batches = source.structure, source.given_model, batches_of(source, name)
    scores = torch.randn(len(masks.costs))
    values = ~masks.select(scores, 1.0, None) * (1 + scores.flip(0) / 4)  # learnt masks do not end at 1
    with tap(model, masks.taps(lambda _: values)):
        masked = [source.task.features(model, batch) for batch in batches]
    plan, tensors = masks.plan(values), masks.folded(values, dict(model.named_parameters()))
    small = assemble(structure.kind, plan.config(structure), cut(structure, plan, tensors))
    for batch, expected in zip(batches, masked, strict=True):
        torch.testing.assert_close(source.task.features(small, batch), expected, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(source.task.features(model, batch), expected, atol=1e-2)
    assert 0 <= masks.parameters - small.num_parameters() < masks.costs.max()


def test_the_highest_scores_go_after_each_pool_is_standardised():
    _, masks = masks_of()
    scores = torch.randn(len(masks.costs), generator=torch.Generator().manual_seed(0))
    chosen = masks.select(scores, 0.5, None)
    assert torch.equal(masks.select(torch.where(masks.attends, 1000 * scores + 7, scores), 0.5, None), chosen)
    assert scores[chosen & ~masks.attends].min() > scores[~chosen & ~masks.attends].max()
    assert masks.costs[chosen].sum() == pytest.approx(masks.removed / 2, abs=int(masks.costs.max()))


def test_no_module_is_emptied():
    _, masks = masks_of()
    scores = torch.randn(len(masks.costs))
    scores[masks.all[0].entries] += 100
    assert min(kept(masks, masks.select(scores, 1.0, None)).values()) == 1 / masks.all[0].size


def test_the_schedules_are_the_papers():
    shares = {
        name: [masks_of(shrink=name)[1].progress(step, 5) for step in range(1, 6)] for name in ("cosine", "linear")
    }
    assert shares["cosine"] == pytest.approx([math.sin(math.pi * step / 8) for step in range(5)])
    assert shares["linear"] == [0, 0.25, 0.5, 0.75, 1]
    assert [masks_of(shrink="one-shot")[1].progress(step, 4) for step in range(1, 5)] == [0, 0, 0, 1]
    assert [masks_of(shrink="iterative")[1].progress(step, 8) for step in (1, 2, 5, 8)] == [0, 0.25, 0.5, 1]


def test_a_score_is_the_signed_gradient_summed_over_steps_and_masks_shrink_together():
    source, masks = masks_of("vit")
    (batch,), reference = batches_of(source, "vit"), torch.ones(len(masks.costs), requires_grad=True)
    with tap(plain := pictures.make("vit"), masks.taps(lambda _: reference)):
        torch.nn.functional.cross_entropy(plain(**batch.inputs).logits, batch.labels, reduction="sum").backward()
    objective = MaskedLearning(source.given_model, source, TrainOptions(), 1e-3, masks=masks, ratios=None, steps=3)
    for step in (1, 2):  # the first leaves all masks at 1
        objective(batch, "student")["cross_entropy"].backward()
        objective.zero_grad()
        objective.after_step(step, 3)
    torch.testing.assert_close(objective.gates.grad, 2 * reference.grad, atol=1e-5, rtol=1e-4)
    assert objective.gates.unique().tolist() == pytest.approx([1 - 0.5**0.5, 1])
    assert not any(parameter is objective.gates for parameter in objective.phases()[0].parameters)


def test_ratios_are_equal_or_by_hand():
    def shares(**options):
        _, masks = masks_of(**options)
        chosen = masks.select(torch.randn(len(masks.costs)), 1.0, *masks.allocations.values())
        assert masks.costs[chosen].sum() >= masks.removed
        return kept(masks, chosen)

    equal = shares(allocation="equal").values()
    assert max(equal) - min(equal) <= 1 / 8
    by_hand = shares(ratio={"cross-attention": "25%", "vision": "100%", "vision.mlp": "50%"})
    assert [
        by_hand[key] for key in (("answer", 1, "cross-attention"), ("vision", 0, "attention"), ("vision", 2, "mlp"))
    ] == [0.25, 1, 0.5]


@pytest.mark.parametrize("shrink", ["linear", "one-shot", "iterative"])
def test_each_baseline_reaches_the_size(labelled, shrink):
    result = paredown.prune(shrink=shrink, search_steps=8, **labelled)
    first, last = result.record["models"]
    assert 0.48 < last["parameters"] / first["parameters"] <= 0.5
    assert ("masks" in result.record["search"]["history"]["losses"][0]) == (shrink != "linear")


def test_a_grid_keeps_the_ratios_with_the_least_validation_loss(labelled):
    search = paredown.prune(allocation="grid", search_steps=3, **labelled).record["search"]
    losses = search["validation_losses"]
    assert len(set(losses.values())) == 3 and search["allocation"] == min(losses, key=losses.get)


def test_it_says_first_that_the_shape_is_uneven_and_stock_loading_fails(labelled, tmp_path, capsys):
    result = paredown.prune(search_steps=3, output=tmp_path / "small", **labelled | {"quiet": False})
    said = capsys.readouterr().err
    assert said.index("only paredown.load") < said.index("Searching")
    assert (
        "--search-steps 3" in result.record["repeat"] and "paredown.load" in (tmp_path / "small/README.md").read_text()
    )
    assert (
        len(
            {
                block["head_dim"]
                for block in json.loads((tmp_path / "small/config.json").read_text())["paredown_uneven"]["layers"]
            }
        )
        > 1
    )
    with pytest.raises(RuntimeError):
        type(result.model).from_pretrained(tmp_path / "small")


@pytest.mark.parametrize("shrink", ["cosine", "iterative"])
def test_an_interrupted_search_resumes_to_the_same_weights(labelled, shrink, tmp_path, monkeypatch):
    settings = labelled | {"search_steps": 8, "steps": 2, "save_every": 2, "shrink": shrink}
    whole, after_step, steps = paredown.compress(output=tmp_path / "a", **settings), MaskedLearning.after_step, []

    def failing(objective, step, total):
        steps.append(step)
        if len(steps) == 6:
            raise KeyboardInterrupt
        after_step(objective, step, total)

    monkeypatch.setattr(MaskedLearning, "after_step", failing)
    with pytest.raises(KeyboardInterrupt):
        paredown.compress(output=tmp_path / "b", **settings)
    resumed = paredown.compress(output=tmp_path / "b", resume=True, **settings)
    assert steps == [1, 2, 3, 4, 5, 6, 5, 6, 7, 8]
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "5%"}, "smallest reachable size.*keeps every layer"),
        ({"ratio": ["mlp=90%", "attention=90%"]}, "at these ratios"),
        ({"ratio": "text=50%"}, "names no component.*vision.mlp"),
        ({"num_hidden_layers": 2}, "does not go with --method upop"),
        ({"method": "obs", "shrink": "linear"}, "needs --method upop"),
        ({"hidden_weight": 1}, "needs --retrain teacher"),
    ],
)
def test_mistakes_are_named(labelled, options, message):
    with pytest.raises(ParedownError, match=message):
        paredown.compress(**labelled | options)


def test_it_needs_labels_and_a_model_of_images(labelled, source, data, tmp_path):
    bare = pictures.table(tmp_path / "bare.parquet", ({"image": row["image"]} for row in pictures.rows("vit", 40)))
    with pytest.raises(ParedownError, match=r"no labels.*leave out --method upop"):
        paredown.prune(**labelled | {"data": bare})
    with pytest.raises(ParedownError, match="for models of images"):
        paredown.prune(source, data=data, keep="60%", method="upop")
