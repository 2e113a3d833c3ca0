"""Built-in inputs for chat models that see and draw: questions, things to draw, and pictures for the report."""

import itertools
from functools import cache

from PIL import Image, ImageDraw

from paredown.data.pictures import Picture, picture_of
from paredown.data.scenes import Scene

BUILT_IN = "built-in prompts"
# They suit any image.
QUESTIONS = (
    *("Describe this image.", "What is happening in this picture?", "Write a caption for this photo."),
    *("What is the main subject?", "What is in the background?", "What is in the foreground?", "What do you see?"),
    *("Where was this taken?", "Is this indoors or outdoors?", "What time of day is it?", "What is the weather like?"),
    *("How many people are there?", "Are there any animals?", "List the objects in the image.", "What is on the left?"),
    *("What colors stand out?", "What color is the largest object?", "What is in the center?", "What is on the right?"),
    *("Is there any text? If so, read it.", "Is this a photo or a drawing?", "What mood does the image have?"),
    *("What might happen next?", "What is unusual here?", "Give this image a title.", "What is the subject doing?"),
    *("描述这张图片。", "Was ist auf dem Bild zu sehen?", "¿Qué hay en la imagen?", "Que voit-on sur cette image ?"),
)
SHOWN_DRAWINGS = (
    "A red apple on a wooden table.",
    "A lighthouse on a cliff at sunset, oil painting.",
    "A corgi wearing a blue scarf in the snow.",
    "Two yellow cubes beside a green ball.",
)
_THINGS = (
    "an old man; a smiling girl; a woman in a long coat; a boy with a kite; a chef; an astronaut; a dancer; a knight; "
    "a cat; a golden retriever; a horse; an owl; a fox; an elephant; a panda; a butterfly; a goldfish; a dragon; "
    "a bicycle; a sports car; a sailing boat; a steam train; an aeroplane; a robot; a guitar; an armchair; a clock; "
    "a castle; a cottage; a bridge; a skyscraper; a temple; an oak tree; a bunch of tulips; a cactus; a waterfall; "
    "a bowl of noodles; a slice of cake; a cup of coffee; three oranges; two white birds; a purple umbrella; "
    "a sign that says OPEN; a stack of books"
)
_PLACES = (
    "in a forest; on a beach; in a busy street; in a kitchen; in the mountains; in a desert; in a garden; by a lake; "
    "under the stars; in the rain; in a market; in a library; on a white background; in space; in a meadow; at dawn"
)
_STYLES = (
    "a photograph; a close-up photograph; a watercolor; a pencil sketch; digital art; a 3D render; anime style; "
    "a cinematic shot with soft light; a black and white photograph; a children's book illustration"
)


def drawing_prompts() -> list[str]:
    every = itertools.product(*(words.split("; ") for words in (_THINGS, _PLACES, _STYLES)))
    return [f"{thing[0].upper()}{thing[1:]} {place}, {style}." for thing, place, style in every]


def shown_scenes() -> list[Scene]:
    """Three simple drawings, each with a question."""
    house, shapes, sign = images = [Image.new("RGB", (256, 256), colour) for colour in ("skyblue", "white", "yellow")]
    pen = ImageDraw.Draw(house)
    pen.rectangle((0, 190, 256, 256), "forestgreen")
    pen.ellipse((190, 20, 240, 70), "gold")
    pen.rectangle((60, 120, 170, 205), "ivory")
    pen.polygon([(45, 120), (115, 60), (185, 120)], "firebrick")
    pen.rectangle((100, 155, 130, 205), "saddlebrown")
    pen = ImageDraw.Draw(shapes)
    pen.ellipse((25, 85, 115, 175), "red")
    pen.rectangle((145, 85, 235, 175), "blue")
    ImageDraw.Draw(sign).text((128, 128), "EXIT 42", "black", anchor="mm", font_size=56)
    asked = "What is in this picture?", "What color is the circle?", "What does the sign say?"
    return [Scene((picture_of(image),), questions=((text, ()),)) for image, text in zip(images, asked, strict=True)]


@cache
def blank_picture() -> Picture:
    return picture_of(Image.new("RGB", (32, 32), "grey"))
