"""The prompts from which a model writes its own data, and those that reports show answers to."""

import random
from collections.abc import Iterator, Sequence

from paredown.data.samples import Document


def _entries(text: str) -> tuple[str, ...]:
    return tuple(" ".join(entry.split()) for entry in text.split("|"))


# Shown in reports. None of them is ever trained on.
QUESTIONS = _entries("""What is the capital of France? | Why do we have day and night? | Say hello to my friend Sam. |
    Give me one tip for sleeping well.""")
OPENINGS = _entries("The capital of France is | Water boils when | Once upon a time | The best way to learn is")

_TOPICS = _entries("""photosynthesis | gravity | volcanoes | the solar system | black holes | evolution | DNA |
    vaccines | the human heart | the brain | electricity | magnets | chemical reactions | the water cycle | climate
    change | earthquakes | oceans | rainforests | deserts | bacteria | light | sound | atoms | the weather | the
    seasons | the Roman Empire | ancient Egypt | the Middle Ages | the Renaissance | the Industrial Revolution | the
    First World War | the Second World War | the Cold War | the Silk Road | the Vikings | the Ming dynasty | the
    printing press | Napoleon | Shakespeare | Marie Curie | Einstein | Gandhi | Mozart | Leonardo da Vinci | democracy |
    elections | human rights | contract law | taxes | inflation | the stock market | banks | marketing | starting a
    business | saving money | job interviews | remote work | teamwork | customer service | the internet | databases |
    machine learning | encryption | operating systems | smartphones | robots | video games | social media | electric
    cars | aeroplanes | railways | bridges | ships | solar power | farming | recycling | algebra | geometry |
    probability | prime numbers | fractions | statistics | poetry | novels | painting | jazz | pop music | films |
    theatre | photography | architecture | fashion | philosophy | religion | mythology | grammar | learning a language |
    school | football | basketball | tennis | chess | the Olympic Games | running | swimming | yoga | nutrition |
    diabetes | first aid | stress | friendship | parenting | weddings | birthdays | travel | camping | gardening |
    baking bread | coffee | pasta | soup | moving house | television | newspapers""")
_THINGS = _entries("""dog | cat | horse | elephant | whale | bee | penguin | lion | spider | cow | owl | frog | apple |
    banana | potato | lemon | rose | tree | river | mountain | cloud | star | planet | island | bicycle | piano | clock
    | book | hammer | computer | camera | umbrella | library | hospital | doctor | teacher | pilot | farmer | triangle |
    verb""")
_PLACES = _entries("""Germany | Italy | Spain | England | Japan | China | India | Brazil | Canada | Mexico | Egypt |
    Kenya | Australia | Russia | Turkey | Greece | Sweden | Poland | Peru | Nigeria | South Korea | Thailand | Ireland |
    Portugal | the United States | Argentina | Norway | Iran | Vietnam | the Netherlands""")
_LANGUAGES = _entries("Spanish | French | German | Italian | Portuguese | Chinese | Japanese | Korean | Russian")
_CODE = _entries("Python | Python | Python | JavaScript | Java | C++ | Rust | Go")
_JOBS = _entries("""reverses a string | sorts a list | counts the words in a file | checks whether a number is prime |
    finds the largest item | merges two dictionaries | parses a date | removes duplicates | walks a binary tree |
    computes an average | validates an email address | reads a CSV file | retries a failed request | multiplies
    matrices""")

_REQUESTS = _entries("""Explain {topic} in simple terms. | Tell me about {topic}. | Why should I care about {topic}? |
    Give me three facts about {topic}. | What do people get wrong about {topic}? | How would you teach a child about
    {topic}? | What is the link between {topic} and {other}? | Write a short news report about {topic}. | Give me some
    advice on {topic}. | Write a short poem about {topic}. | Write an email to a colleague about {topic}. | Summarize
    the history of {topic}. | I am new to {topic}. Where do I start? | Write a very short story about {a_thing}. | Plan
    a weekend in {place}. | A box holds {a} pens. How many pens are in {b} boxes? Explain. | Solve x + {a} = {b}. |
    Write a {code} function that {job}. | In {code}, show code that {job}, and explain it. | Translate into {language}:
    I would like to see {a_thing}. | Write in {language} about {topic}. | Rewrite this politely: stop talking about
    {topic}. | Fix the grammar: yesterday we seen {a_thing} in {place}. | Tell me a joke about {a_thing}. | Suggest a
    title for an essay on {topic}. | Describe {topic} in one sentence. | Hello! | Hi, how are you? | Who are you? | What
    can you help me with? | Thanks, that helped. | I have had a hard day. | Can you help me with {topic}?""")
# How everyday questions begin. The model finishes them, which gives far more variety than a list could.
_QUESTION_STARTS = _entries("""What is | What is the | What is the | What is a | What are | What do | What does | What
    color | What kind of | What happens when | What is the name of the | Which | Which country | Which is | Who | Who
    is | Who was | Who invented | Where is | Where do | When did | When is | Why do | Why is | How many | How many | How
    much | How long | How do I | How does | Is | Can | Do | Name a | Name the | In which | What is {a} |
    Does {a_thing} | What does {a_thing} | In {place}, what | What is the capital of | Can you tell me""")
_STARTS = (
    *_entries("""{Topic} | {Topic} is | The history of {topic} | A new study of {topic} | In {year}, | In {year}, the
    government of {place} | Born in {place} in {year}, | The {thing} | The {thing} is | When I first learned about
    {topic}, | Here is how | {Place} | The city, one of the oldest in {place}, | "I saw {a_thing}," | She had never |
    Last week, | According to | Chapter {a} | Question: | Dear | The album | The film | During the war, | The team"""),
    "import",
    "def",
    "class",
    "# This function {job}\n",
    "// This {code} function {job}\n",
)


def seeds(rng: random.Random, words: Sequence[str], questions: Sequence[str], chat: bool) -> Iterator[Document]:
    """Endless prompts: requests to answer if the model can `chat`, and texts to continue.

    `words` come from the model's vocabulary, and so lead to subjects and languages that no fixed list foresees.
    """
    while True:
        draw = rng.random()
        if chat and draw < 0.75:
            request = rng.choice(questions) if questions and draw < 0.5 else _fill(rng.choice(_REQUESTS), rng, words)
            yield (("user", request),)
        elif words and draw > 0.92:
            yield rng.choice(words).capitalize()
        else:
            yield _fill(rng.choice(_STARTS), rng, words)


def question_start(rng: random.Random) -> tuple[str, str]:
    """A text that leads a model to write a short question, and the question's first words, with which it ends."""
    start = _fill(rng.choice(_QUESTION_STARTS), rng, ())
    return f"Easy quiz questions on {rng.choice(_TOPICS + _THINGS)}:\n1. {start}", start


def _fill(template: str, rng: random.Random, words: Sequence[str]) -> str:
    topic = rng.choice(words if words and rng.random() < 0.3 else _TOPICS)
    thing, place = rng.choice(_THINGS), rng.choice(_PLACES)
    return template.format(
        topic=topic,
        Topic=topic[0].upper() + topic[1:],
        other=rng.choice(_TOPICS),
        thing=thing,
        a_thing=("an " if thing[0] in "aeiou" else "a ") + thing,
        place=place,
        Place=place[0].upper() + place[1:],
        language=rng.choice(_LANGUAGES),
        code=rng.choice(_CODE),
        job=rng.choice(_JOBS),
        a=rng.randint(2, 40),
        b=rng.randint(2, 12),
        year=rng.randint(1750, 2020),
    )
