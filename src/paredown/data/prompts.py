"""The prompts from which a model writes its own data, and those that reports show answers to."""

import random
import unicodedata
from collections.abc import Iterator, Mapping, Sequence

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

_NAMES = _entries("""parse | read_config | token | buffer | cache | node | format_value | handler | connection | queue |
    encode | match | option | stream | logger | compare | split_path | timer | message | reader""")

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
_STARTS = _entries("""{Topic} | {Topic} is | The history of {topic} | A new study of {topic} | In {year}, | In {year},
    the government of {place} | Born in {place} in {year}, | The {thing} | The {thing} is | When I first learned about
    {topic}, | Here is how | {Place} | The city, one of the oldest in {place}, | "I saw {a_thing}," | She had never |
    Last week, | According to | Chapter {a} | Question: | Dear | The album | The film | During the war, | The team""")
_CODE_STARTS = (
    *("import", "from", "def", "class", "def _", "#include", "function", "public class", "SELECT"),
    *("# This function {job}\n", "// This {code} function {job}\n", '"""Utilities for {topic}."""\n\nimport'),
    *("class {Name}:\n    def __init__(self,", "class {Name}(", "def {name}(", "    def {name}(self,"),
    *('def {name}(path, *args):\n    """', "    def _{name}(self):\n        if", "    try:\n        {name} ="),
    *("# {Name} module\n#\n#", "        for {name} in", "        raise ValueError("),
)
# Openings that a speaker of the language continues in it, and a request in it, by a letter that marks its script.
_ABROAD = {
    "\u4e2d": (
        "中国的历史 | 今天，我们 | 根据最新的研究， | 这座城市 | 他说：“ | 在日常生活中，",
        "请用中文介绍一下 {topic}。",
    ),
    "\u306e": (
        "日本の歴史は | 今日は、 | この町には | 最近の研究によると、 | 彼女は",
        "{topic} について日本語で教えてください。",
    ),
    "\ud55c": ("한국의 역사는 | 오늘은 | 이 도시는 | 최근 연구에 따르면", "{topic} 에 대해 한국어로 설명해 주세요."),
    "\u044f": ("История города | Сегодня мы | По данным учёных, | Он сказал, что", "Расскажи по-русски про {topic}."),
    "\u0639": ("تاريخ المدينة | في هذا العام | قال الباحثون إن", "اشرح بالعربية موضوع {topic}"),
    "\u0915": ("भारत का इतिहास | आज हम | इस शहर में", "{topic} के बारे में हिंदी में बताइए।"),
    "\u0e01": ("ประวัติศาสตร์ของ | วันนี้เรา", "อธิบายเรื่อง {topic} เป็นภาษาไทย"),
    "\u00fc": ("Die Geschichte der Stadt | Heute wollen wir | Im Jahr {year} wurde", "Erkläre auf Deutsch: {topic}."),
    "\u00e8": ("L'histoire de la ville | Aujourd'hui, nous | En {year}, le", "Explique en français : {topic}."),
    "\u00f1": ("La historia de la ciudad | Hoy vamos a | En {year}, el gobierno", "Explica en español: {topic}."),
    "\u00e3": ("A história da cidade | Hoje nós vamos | Em {year}, o governo", "Explique em português: {topic}."),
    "\u1ec7": ("Lịch sử của thành phố | Hôm nay chúng ta", "Hãy giải thích bằng tiếng Việt: {topic}."),
}
_CODE_SHARE, _MOST_ABROAD = 0.18, 0.45


def languages(pieces: Sequence[str]) -> dict[str, float]:
    """The share of prompts for each language, from some `pieces` of the vocabulary.

    A tokenizer spends its tokens as its training text did, so it shows which languages a model speaks. The root gives
    the smaller ones more than their proportion.
    """
    shares = {}
    for letter in _ABROAD:
        script = unicodedata.name(letter).split()[0]
        # A language in Latin letters shows only in the few of its tokens that have the marking letter.
        marked = (
            letter in p if script == "LATIN" else unicodedata.name(p[-1], "").startswith(script) for p in pieces if p
        )
        shares[letter] = 0.6 * (sum(marked) / max(len(pieces), 1)) ** 0.5
    scale = min(1.0, _MOST_ABROAD / max(sum(shares.values()), 1e-9))
    return {letter: share * scale for letter, share in shares.items() if share}


def seeds(
    rng: random.Random, words: Sequence[str], questions: Sequence[str], chat: bool, abroad: Mapping[str, float]
) -> Iterator[Document]:
    """Endless prompts: requests to answer if the model can `chat`, and texts to continue.

    `words` come from the model's vocabulary, and so lead to subjects and languages that no fixed list foresees.
    `abroad` is what `languages` gives.
    """
    while True:
        kinds = {**abroad, "code": _CODE_SHARE, "English": 1 - _CODE_SHARE - sum(abroad.values())}
        (kind,), draw = rng.choices(list(kinds), list(kinds.values())), rng.random()
        if kind == "code":
            yield _fill(rng.choice(_CODE_STARTS), rng, words)
        elif kind in abroad:
            openings, request = _ABROAD[kind]
            asks = chat and draw < 0.5
            text = _fill(request if asks else rng.choice(_entries(openings)), rng, ())
            yield (("user", text),) if asks else text
        elif chat and draw < 0.75:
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
        name=(name := rng.choice(_NAMES)),
        Name=name.title().replace("_", ""),
        job=rng.choice(_JOBS),
        a=rng.randint(2, 40),
        b=rng.randint(2, 12),
        year=rng.randint(1750, 2020),
    )
