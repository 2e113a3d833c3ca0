"""Model-written questions that every chat model should manage, each with the words of which its answer holds one."""

import re

QUIZ: dict[str, dict[str, str]] = {
    "English": {
        "Which city is the capital of Italy?": "rome",
        "What color is grass?": "green",
        "How many days are in a week?": "seven|7",
        "Which is the largest planet in our solar system?": "jupiter",
        "What sweet food do bees make?": "honey",
        "Which season comes after winter?": "spring",
        "Who wrote Romeo and Juliet?": "shakespeare",
        "Which organ pumps blood through the body?": "heart",
        "In which country is Tokyo?": "japan",
        "How many legs does a dog have?": "four|4",
        "What is the opposite of hot?": "cold",
        "What is the first month of the year?": "january",
    },
    "Chinese": {
        "中国的首都是哪座城市？": "北京",
        "草是什么颜色的？": "绿|綠",
        "一个星期有几天？": "七|7",
        "冬天之后是哪个季节？": "春",
        "太阳系里最大的行星是哪一颗？": "木星",
    },
    "Japanese": {
        "日本の首都はどこですか？": "東京|とうきょう",
        "雪は何色ですか？": "白|しろ",
        "一週間は何日ありますか？": "七|7|なのか",
        "冬の次の季節は何ですか？": "春|はる",
        "日本でいちばん高い山は何ですか？": "富士|ふじ",
    },
    "Korean": {
        "대한민국의 수도는 어디인가요?": "서울",
        "바나나는 무슨 색인가요?": "노란|노랑|노랗|황색",
        "일주일은 며칠인가요?": "7|칠 ?일|일곱|이레",
        "겨울 다음에 오는 계절은 무엇인가요?": "봄",
        "태양계에서 가장 큰 행성은 무엇인가요?": "목성",
    },
    "German": {
        "Wie heißt die Hauptstadt von Deutschland?": "berlin",
        "Welche Farbe hat Gras?": "grün\\w*",
        "Wie viele Tage hat eine Woche?": "sieben|7",
        "Welche Jahreszeit kommt nach dem Winter?": "frühling|frühjahr",
        "Welcher Planet unseres Sonnensystems ist der größte?": "jupiter",
    },
    "Spanish": {
        "¿Cuál es la capital de España?": "madrid",
        "¿De qué color es la hierba?": "verde",
        "¿Cuántos días tiene una semana?": "siete|7",
        "¿Qué estación viene después del invierno?": "primavera",
        "¿Cuál es el planeta más grande del sistema solar?": "júpiter|jupiter",
    },
}
_SCRIPTS = {"Korean": "[\uac00-\ud7af]", "Japanese": "[\u3040-\u30ff]", "Chinese": "[\u4e00-\u9fff]"}
_SMALL_WORDS = {
    "English": "the is are of and it has have that there which to with",
    "German": "der die das ist sind und hat eine ein von nach dem den nicht mit",
    "Spanish": "el la es son y tiene una un del de los las que con",
    "French": "le les est sont et une du qui dans pour",
}


def is_right(answer: str, words: str) -> bool:
    """Latin words and numbers must stand alone."""
    return re.search(rf"(?<![a-z0-9])(?:{words})(?![a-z0-9])", answer, re.IGNORECASE) is not None


def is_in(language: str, answer: str) -> bool:
    """By its script, and within Latin by its small words. A bare name or number suits every language of its script."""
    words = re.findall(r"[a-zà-ÿ]+", answer.lower())
    counts = {name: len(re.findall(script, answer)) for name, script in _SCRIPTS.items()}
    if sum(counts.values()) > len(words):
        brief = counts["Chinese"] <= 4 and not counts["Korean"]  # 東京。
        found = "Japanese" if counts["Japanese"] or (brief and language == "Japanese") else "Chinese"
        return language == ("Korean" if 2 * counts["Korean"] > sum(counts.values()) else found)
    if not words or language not in _SMALL_WORDS:
        return not words and any(map(str.isdigit, answer))
    small = {name: sum(word in listed.split() for word in words) for name, listed in _SMALL_WORDS.items()}
    return small[language] == max(small.values()) and (small[language] > 0 or len(words) <= 3)
