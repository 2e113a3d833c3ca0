"""Each image task's own metrics, closeness to a reference model, and the cost of one sample."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from more_itertools import sliced
from PIL import ImageOps
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from paredown.data.samples import count_tokens, describe
from paredown.evaluation.quality import finite, means_of, scores_of, share_intervals
from paredown.evaluation.ranking import Ranking, rank
from paredown.evaluation.texts import answer_accuracy, caption_scores
from paredown.hardware import Hardware
from paredown.losses import chunks
from paredown.progress import Advance
from paredown.tasks import Batch
from paredown.tasks.images import Eye, Shot
from paredown.tasks.retrieval import Retrieval
from paredown.tasks.segmentation import Segmentation
from paredown.tasks.speaking import Captioning, VisualQuestions

_SCALES = 0.5, 0.75, 1.0, 1.25, 1.5, 1.75  # as Segmenter's authors have them, each also mirrored
_PIXEL_STRIDE = 37  # closeness is measured on some pixels, since the logits of all would fill the memory
_HEADLINES = ("accuracy", "image_to_text_r1", "cider", "vqa_accuracy", "miou")


class ImageExam:
    """Scores models on the same images, each through its own processor. The first must stay in memory."""

    def __init__(self, held_out: Mapping[str, Sequence[Any]], hardware: Hardware, multi_scale: bool = False) -> None:
        self.held_out, self.hardware, self.multi_scale = held_out, hardware, multi_scale
        self.tokens = sum(map(count_tokens, held_out.values()))
        self.reference: Any = None
        self.features: dict[tuple[str, str], Tensor] = {}  # the reference's, by source and kind
        self.rankings: dict[str, Ranking] = {}

    def describe(self) -> dict[str, dict[str, Any]]:
        return {name: describe(shots) | {"images": len(_scenes(shots))} for name, shots in self.held_out.items()}

    @torch.no_grad()
    def score(self, model: Any, eye: Eye, advance: Advance) -> dict[str, Any]:
        """`quality` by source, the first source's main figure, and the FLOPs of one sample."""
        self.reference, figures = self.reference or model, {}
        self.intervals: dict[str, Any] = {}
        for name, given in self.held_out.items():
            shots: list[Any] = [shot for each in given for shot in eye.recode(each)]
            figures[name] = self._figures(model, shots, name, advance)
        headline = next(iter(figures.values()))
        found = {key: headline[key] for key in _HEADLINES if key in headline}
        return found | {"flops": self._flops(model, eye), "quality": figures, "intervals": self.intervals}

    def typical(self, eye: Eye) -> Batch:
        """One pass of samples, with one text each."""
        given = [*self.held_out.values()][-1]
        kind = min(shot.kind for shot in given)
        some = next(self._groups([shot for shot in given if shot.kind == kind]))
        return eye.task.collate([self._single(shot) for each in some for shot in eye.recode(each)], eye, self.hardware)[
            0
        ]

    def _figures(self, model: Any, shots: Sequence[Any], name: str, advance: Advance) -> dict[str, float]:
        if not isinstance(task := shots[0].eye.task, Retrieval):
            return self._predictions(model, shots, name, advance) | self._own(model, shots)
        ranking = rank(model, shots, task, self.hardware, advance)
        first = self.rankings.setdefault(name, ranking)
        finite([ranking.logits.sum().item()], name)
        return ranking.figures | ({} if first is ranking else ranking.against(first))

    def _batch(self, shots: Sequence[Shot]) -> Batch:
        return shots[0].eye.task.collate(shots, shots[0].eye, self.hardware)[0]

    def _comparable(self, eye: Any) -> bool:
        return True

    def _single(self, shot: Any) -> Shot:
        return replace(shot, texts=shot.texts[:1])

    def _groups(self, shots: Sequence[Shot]) -> Iterator[Sequence[Shot]]:
        count = max(1, self.hardware.pass_tokens // len(shots[0]))
        return sliced(shots, count)

    def _predictions(self, model: Any, shots: Sequence[Shot], name: str, advance: Advance) -> dict[str, float]:
        """On the samples as they are trained on. A model with other tokens or windows is not compared."""
        task, found, labels = shots[0].eye.task, [], []
        stride = _PIXEL_STRIDE if isinstance(task, Segmentation) else 1
        for group in self._groups(shots):
            batch = self._batch(group)
            found.append(task.features(model, batch)[::stride].to("cpu", copy=True))
            labels.append(batch.labels[::stride].cpu())
            advance(batch.tokens)
        features, known, sums = torch.cat(found), torch.cat(labels), Counter[str]()
        theirs, device = self.features.setdefault((name, batch.kind), features), self.hardware.device
        compared = theirs is not features and len(theirs) == len(features) and self._comparable(shots[0].eye)
        wordy = task.talks or isinstance(task, Captioning)
        head, their_head = task.head(model, batch.kind), task.head(self.reference, batch.kind)
        for rows in chunks(features, 256 if wordy else 16_384):
            reference = their_head(theirs[rows].to(device)) if compared else None
            scores = scores_of(head(features[rows].to(device)), reference, known[rows].to(device), True)
            sums.update({key: each.sum().item() for key, each in scores.items()})
        figures = means_of(sums, len(features), name)
        plain = not (wordy or isinstance(task, Segmentation))
        self.intervals[name] = share_intervals(figures, len(features), sums["labelled"]) if plain else {}
        return {key: value for key, value in figures.items() if plain or key not in ("accuracy", "top5")}

    def _own(self, model: Any, shots: Sequence[Shot]) -> dict[str, float]:
        task, labelled = shots[0].eye.task, [shot for shot in _scenes(shots) if shot.label >= 0]
        if not labelled:
            return {}
        if isinstance(task, Segmentation):
            return self._segmentation(model, task, labelled)
        if isinstance(task, VisualQuestions):
            asked = [(shot, *question) for shot in labelled for question in shot.scene.questions if question[1]]
            each = [
                replace(shot, texts=tuple((q, None) for q, given in shot.scene.questions if given)) for shot in labelled
            ]
            answers = zip(self._write(model, task, each), asked, strict=True)
            return {"vqa_accuracy": statistics.mean(answer_accuracy(text, given) for text, (_, _, given) in answers)}
        if isinstance(task, Captioning):
            written = self._write(model, task, [replace(shot, texts=(("", None),)) for shot in labelled])
            return caption_scores(written, [shot.scene.captions for shot in labelled])
        return {}

    def _write(self, model: Any, task: Captioning, shots: Sequence[Shot]) -> list[str]:
        return [text for group in self._groups(shots) for text in task.write(model, group, self.hardware)]

    def _segmentation(self, model: Any, task: Segmentation, shots: Sequence[Shot]) -> dict[str, float]:
        """On whole images at their own size, with the pixels of all pooled."""
        eye, count = shots[0].eye, shots[0].eye.config.num_labels
        tables = torch.zeros(1 + self.multi_scale, count * count, dtype=torch.long)
        scales = Counter(max(1.0, scale) for scale in _SCALES)  # no image is made smaller than a window
        for shot in shots:
            image = shot.scene.images[0].rgb()
            right = torch.from_numpy(task.classes_of(shot.scene, eye, image.size)).long()
            ways = [task.segment(model, image, eye, self.hardware)]
            if self.multi_scale:
                ways.append(torch.zeros_like(ways[0]))
                for scale, times in scales.items():
                    plain = ways[0] if scale == 1 else task.segment(model, image, eye, self.hardware, scale)
                    ways[1] += times * (
                        plain + task.segment(model, ImageOps.mirror(image), eye, self.hardware, scale).flip(2)
                    )
            for table, probabilities in zip(tables, ways, strict=True):
                table += (right * count + probabilities.argmax(0).cpu())[right >= 0].bincount(minlength=count * count)
        single, *multi = tables.view(-1, count, count)
        if not single.any():
            return {}
        figures = {"miou": mean_iou(single), "pixel_accuracy": (single.trace() / single.sum()).item()}
        return figures | ({"miou_multi_scale": mean_iou(multi[0])} if multi else {})

    def _flops(self, model: Any, eye: Eye) -> int:
        """The counter knows attention only as plain products."""
        batch = eye.task.collate(self.typical(eye).samples[:1], eye, self.hardware)[0]
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            eye.task.head(model, batch.kind)(eye.task.features(model, batch))
        return counter.get_total_flops()


def mean_iou(table: Tensor) -> float:
    """From the pixels by right class and predicted class. A class that is neither present nor predicted is left out."""
    return (table.diagonal() / (table.sum(0) + table.sum(1) - table.diagonal())).nanmean().item()


def _scenes(shots: Sequence[Shot]) -> list[Shot]:
    """One shot of each."""
    return list({shot.scene: shot for shot in shots}.values())
