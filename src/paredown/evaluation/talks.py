"""A chat model's answers about images and its drawings, against the data and against the first model."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image, ImageOps
from torch import Tensor

from paredown.data.chats import Chat, first_request
from paredown.data.pictures import Picture
from paredown.data.subjects import SHOWN_DRAWINGS, shown_scenes
from paredown.evaluation.drawings import Judge, clip_score, diversity, frechet_distance
from paredown.evaluation.images import ImageExam
from paredown.evaluation.texts import caption_scores, holds_answer, overlap
from paredown.hardware import Hardware
from paredown.options import DataOptions
from paredown.progress import Advance
from paredown.shelf import Shelf
from paredown.tasks import Batch
from paredown.tasks.drawing import as_text
from paredown.tasks.sight import Sight, remembered
from paredown.tasks.talks import DRAWING, Talk

_DRAWN = {True: 16, False: 256}  # from each source, by whether it is a CPU
_SHORT = 3  # words of an answer that is either right or wrong
_SHOWN, _THUMBNAIL = 4, (192, 192)
_IN_RAM, _REMEMBERED = 10**9, 8 * 10**9  # bytes of image states


@dataclass(frozen=True)
class Question:
    picture: Picture | None
    chat: Chat
    references: Sequence[str] = ()
    caption: bool = False

    @property
    def is_short(self) -> bool:
        return bool(self.references) and not self.caption and all(len(r.split()) <= _SHORT for r in self.references)


class TalkExam(ImageExam):
    """Answers are greedy. Every model draws from the same random numbers."""

    def __init__(
        self, held_out: Mapping[str, Sequence[Any]], hardware: Hardware, options: DataOptions, judge: Judge | None
    ) -> None:
        super().__init__(held_out, hardware)
        self.options, self.judge, self.vocabulary = options, judge, dict[str, int]()
        self.answers: dict[str, list[str]] = {}  # the first model's
        self.embeddings: dict[tuple[str, str], Tensor] = {}  # of its drawings, and of real images

    def describe(self) -> dict[str, dict[str, Any]]:
        found = super().describe()
        for name, talks in self.held_out.items():
            found[name] |= {"questions": len(questions(talks)), "drawings": len(self._drawn(talks))}
        return found

    def score(self, model: Any, eye: Any, advance: Advance) -> dict[str, Any]:
        """Also the `answers` and `drawings` that the report shows."""
        self.vocabulary = self.vocabulary or eye.tokenizer.get_vocab()
        with closing(Shelf(_IN_RAM)) as shelf:
            self.sight = Sight(shelf, _REMEMBERED)
            return super().score(model, eye, advance) | self._shown(model, eye)

    def _figures(self, model: Any, shots: Sequence[Talk], name: str, advance: Advance) -> dict[str, float]:
        figures: dict[str, float] = {}
        if seeing := [talk for talk in shots if not talk.draws]:
            figures |= self._predictions(model, seeing, name, advance) | self._answers(model, seeing, name)
        if drawing := [talk for talk in shots if talk.draws]:
            figures |= {f"{DRAWING}_{key}": v for key, v in self._predictions(model, drawing, name, advance).items()}
        if self.judge and len(drawn := self._drawn(shots)) > 1:
            figures |= self._drawings(model, self.judge, drawn, name)
        return figures

    def _answers(self, model: Any, talks: Sequence[Talk], name: str) -> dict[str, float]:
        asked = questions(talks)
        answers, figures = [text for text, _ in self._answer(model, talks[0].eye, asked)], dict[str, float]()
        pairs = list(zip(answers, asked, strict=True))
        if long := [(text, q.references) for text, q in pairs if q.references and not q.is_short]:
            figures |= caption_scores(*zip(*long, strict=True))
        if short := [holds_answer(text, q.references) for text, q in pairs if q.is_short]:
            figures["vqa_accuracy"] = statistics.mean(short)
        if (first := self.answers.setdefault(name, answers)) is not answers:
            shares = list(map(overlap, answers, first))
            figures |= {"same_answer": shares.count(1) / len(shares), "answer_overlap": statistics.mean(shares)}
        return figures

    def _drawings(self, model: Any, judge: Judge, talks: Sequence[Talk], name: str) -> dict[str, float]:
        prompts = [talk.chats[0][0][1] for talk in talks]
        images, texts = judge.embed(self.hardware, self._draw(model, talks[0].eye, prompts), prompts)
        figures = {"clip_score": clip_score(images, texts), "diversity": diversity(images)}
        real = [talk.scene.images[0] for talk in talks if talk.scene.images]
        if len(real) > 1 and (name, "fid") not in self.embeddings:
            (self.embeddings[name, "fid"],) = judge.embed(self.hardware, [picture.rgb() for picture in real])
        self.embeddings.setdefault((name, "fid_to_first"), images)
        references = ((key, found) for (source, key), found in self.embeddings.items() if source == name)
        return figures | {key: frechet_distance(images, found) for key, found in references if found is not images}

    def _shown(self, model: Any, eye: Any) -> dict[str, Any]:
        talks = [talk for part in self.held_out.values() for talk in part]
        asked = [Question(scene.images[0], (("user", scene.questions[0][0]),)) for scene in shown_scenes()]
        prompts: Sequence[str] = SHOWN_DRAWINGS
        if self.options.show_data:
            asked, prompts = questions(talks)[:_SHOWN], [talk.chats[0][0][1] for talk in self._drawn(talks)[:_SHOWN]]
        shown: dict[str, Any] = {}
        if eye.draw_share < 1 and asked:
            shown["answers"] = [
                {"prompt": q.chat[-1][1], "answer": text, "ended": ended}
                | ({"image": _thumbnail(q.picture.rgb())} if q.picture and model is self.reference else {})
                for q, (text, ended) in zip(asked, self._answer(model, eye, asked), strict=True)
            ]
        if eye.draw_share and prompts:
            drawn = zip(prompts, self._draw(model, eye, prompts), strict=True)
            shown["drawings"] = [{"prompt": prompt, "image": _thumbnail(image)} for prompt, image in drawn]
        return shown

    def _answer(self, model: Any, eye: Any, asked: Sequence[Question]) -> list[tuple[str, bool]]:
        answers = eye.task.answer(model, eye, [(q.picture, q.chat) for q in asked], self.hardware, sight=self.sight)
        return [(text.strip(), ended) for text, ended in answers]

    def _draw(self, model: Any, eye: Any, prompts: Sequence[str]) -> list[Image.Image]:
        codes = eye.task.draw(model, eye, prompts, self.hardware, eye.guidance, seed=self.options.seed)
        return eye.task.decode(model, eye, codes)

    def _drawn(self, talks: Sequence[Talk]) -> list[Talk]:
        return drawn_of(talks, self.options, self.hardware)

    def _batch(self, shots: Sequence[Any]) -> Batch:
        return remembered(super()._batch(shots), self.sight)

    def _comparable(self, eye: Any) -> bool:
        return eye.tokenizer.get_vocab() == self.vocabulary

    def _single(self, shot: Talk) -> Talk:
        return replace(shot, chats=shot.chats[:1])


def drawn_of(talks: Sequence[Talk], options: DataOptions, hardware: Hardware) -> list[Talk]:
    """Those that each model draws itself."""
    return [talk for talk in talks if talk.draws][: options.eval_samples or _DRAWN[hardware.is_cpu]]


def questions(talks: Sequence[Talk]) -> list[Question]:
    """All that the data asks about these samples' scenes, or else a request for a caption."""
    found = []
    for talk in {talk.scene: talk for talk in talks if not talk.draws}.values():
        scene, picture = talk.scene, talk.eye.picture(talk)
        own = [Question(picture, (("user", text),), answers) for text, answers in scene.questions]
        for chat in scene.chats:
            request = first_request(chat)
            own.append(Question(picture, request, [text for _, text in chat[len(request) :][:1] if text]))
        captions = scene.captions if scene.images else ()
        if captions or not own:
            own.append(Question(picture, (("user", talk.eye.caption_prompt),), captions, caption=True))
        found += own
    return found


def _thumbnail(image: Image.Image) -> str:
    return as_text(ImageOps.contain(image, _THUMBNAIL), quality=80)
