"""The manual against the product: its examples run, and its options, families, messages and links are real."""

import ast
import json
import re
import shlex
import shutil
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_type_hints
from unittest import mock

import manual
import pytest
import torch
import yaml
from markdown_it import MarkdownIt
from PIL import Image

import paredown
from paredown import cli
from paredown.checkpoint.layouts import LAYOUTS
from paredown.checkpoint.source import Result
from paredown.deploy import llama_cpp
from paredown.families import FAMILIES, IMAGE_FAMILIES, convnets
from paredown.options import choices_of, flag
from paredown.recipes.files import bundled

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", "README.zh.md", *sorted(f"docs/{file.name}" for file in ROOT.glob("docs/*.md"))]
# Commands that hold one of these are only parsed. Every other example has to run.
NOT_RUN = {
    "pip install ": "it installs packages",
    "python -m pytest": "it is this suite",
    "paredown get-llama-cpp": "it downloads",
    "--tasks arc_easy": "lm-eval downloads its tasks",
    "--push-to-hub ": "it needs the hub; test_exporting.py has a mock",
    "torchrun --nproc-per-node 8 ": "it needs eight devices; test_processes.py starts two processes",
}
BENCHMARKS = "docs/benchmarks.md"  # only parsed: its figures need the published weights and data, and some a GPU
OUTPUT = re.compile(r"""(?:\s-o |\boutput[=:] ?"?)([\w./-]+)""")
HAS_LLAMA_CPP = llama_cpp.program("llama-server") and (llama_cpp.home() / "gguf-py").is_dir()
JOBS = ["compress", "prune", "distill", "finetune", "quantize"]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def tokens(page):
    return MarkdownIt().enable("table").parse(read(page))


def blocks(page):
    return [(token.info, token.content) for token in tokens(page) if token.type == "fence"]


def examples(page):
    """The language and the text of each, in order. A block without a language is a picture, unless it has a command."""
    for language, text in blocks(page):
        if language == "sh":
            commands = re.split(r"&&|\n", text.replace("\\\n", " "))
            yield from ((language, command.strip()) for command in commands if shlex.split(command, comments=True))
        elif language or "paredown " in text:
            yield language, text


def rows(text):
    """The cells of each row of its tables."""
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in re.findall(r"(?m)^\|.*", text)]


def code(text):
    return re.findall(r"`([^`]+)`", text)


def parse(command):
    """As far as the product goes before it opens a model or downloads."""
    words = shlex.split(command, comments=True)
    if "paredown" not in words:
        assert all((ROOT / word).is_file() for word in words if word.endswith(".py"))
        return
    accepted = mock.Mock(side_effect=InterruptedError)
    with mock.patch("paredown.api._running", accepted), mock.patch.object(llama_cpp, "get", accepted):
        with pytest.raises(SystemExit):
            cli.main(words[words.index("paredown") + 1 :])
        assert accepted.called, command


def run_command(text, _):
    program, *words = shlex.split(text, comments=True)
    assert program == "paredown", f"Make it runnable, or list it in NOT_RUN: {text}"
    cli.main(words)


def run_python(text, variables):
    before = set(variables)
    exec(text, variables)
    return [value for name, value in variables.items() if name not in before]


def run_recipe(text, _):
    """A list of steps alone goes on from a pruned model."""
    if isinstance(steps := yaml.safe_load(text), list):
        text = yaml.safe_dump({"version": 1, "model": "large", "data": "my.txt", "output": "staged"})
        text += yaml.safe_dump({"steps": [{"prune": {"keep": "75%"}}, *steps]})
    Path("example.yaml").write_text(text)
    return [paredown.run("example.yaml")]


RUNNERS = {"sh": run_command, "python": run_python, "yaml": run_recipe}


def check_output(path, text):
    if path.suffix == ".png":
        assert len(Image.open(path).getcolors(2**24)) > 1
    elif path.suffix == ".gguf":
        assert path.read_bytes().startswith(b"GGUF")
    else:
        check_folder(path, text)


def check_folder(path, text):
    record = json.loads((path / "paredown.json").read_bytes())
    assert "failure" not in record and all((path / name).exists() for name in record["files"])
    assert not [note for note in record["notes"] if re.search("failed|not scored|stopped early", note)]
    if "export" in record:
        assert record["export"]["verified"]
    if record["command"] == "export":
        return
    assert "report.html" in record["files"]
    first, last = record["models"][0], record["models"][-1]
    if record["command"] == "eval":
        asked = {"--needle": "needle", "--soak": "soak", "--speed on": "speed", "--languages on": "languages"}
        assert last.keys() >= {"quality", *(key for option, key in asked.items() if option in text)}
    elif "quantization" in last:
        assert last["bytes"] < first["bytes"]
    else:
        assert paredown.load(path).num_parameters() == last["parameters"]
    if keep := re.search(r'\bkeep[ =:"]+(\d+)%', text):
        assert last["parameters"] <= first["parameters"] * int(keep[1]) / 100
    if record["command"] in ("compress", "distill", "finetune"):
        assert record["training"]["history"]["losses"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("stand-ins")


@pytest.mark.parametrize("page", [p for p in PAGES if p not in (BENCHMARKS, "README.zh.md") and any(examples(p))])
@mock.patch.dict(FAMILIES)  # an example adds one
def test_a_pages_examples_run_in_order(page, store, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # a name without a stand-in must fail
    manual.shrink_budgets(monkeypatch)
    variables, left_out = manual.variables(), []
    for language, text in examples(page):
        assert language in RUNNERS, f"Mark the block as one of {', '.join(RUNNERS)}: {text}"
        if language == "sh" and any(part in text for part in NOT_RUN):
            parse(text)
            continue
        if language == "sh" and " gguf" in text and not HAS_LLAMA_CPP:
            parse(text)
            left_out.append(text)
            continue
        manual.lay_out(OUTPUT.sub("", text) + " large my.txt" * (language == "yaml"), store)
        outputs = [Path(name) for name in OUTPUT.findall(text)]
        for path in filter(Path.exists, outputs):  # a reference page's examples may each stand alone
            assert not read(page).startswith(("# Guide", "# paredown")), f"{path} was written before: {text}"
            shutil.rmtree(path)
        capsys.readouterr()
        made = RUNNERS[language](text, variables) or []
        printed = capsys.readouterr().out.strip()
        for path in outputs:
            check_output(path, text)
        if " --json" in text:
            assert json.loads(printed)
        assert outputs or printed or any(isinstance(value, Result | torch.nn.Module) for value in made), text
    if left_out:
        pytest.skip(f"all ran but {left_out}, which needs `{llama_cpp.GET}`")


def test_the_benchmarks_commands_are_accepted():
    for language, text in examples(BENCHMARKS):
        assert language == "sh"
        parse(text)


def test_nothing_is_excused_that_the_manual_no_longer_has():
    commands = "\n".join(text for page in PAGES if page != BENCHMARKS for _, text in examples(page))
    assert [part for part in NOT_RUN if part not in commands] == []


def declared(command):
    """Each flag of the command, and its choices."""
    found = {}
    for name, kind in get_type_hints(cli._COMMANDS[command]).items():
        if is_dataclass(kind):
            found |= {flag(option.name): choices_of(option.type) for option in fields(kind)}
        elif name in ("teacher", "json"):
            found[flag(name)] = ()
    return found


def listed(command):
    """The same, by the reference. A row belongs to the commands of its heading, or to that in its first cell."""
    found = {}
    for section in read("docs/commands.md").split("\n### ")[1:]:
        heading = section.partition("\n")[0]
        for *cells, _ in rows(section):
            if command in code(heading) + JOBS * ("Jobs" in heading) + code(cells[0]):
                options = (option.partition(" ") for option in code(cells[-1]) if option.startswith("--"))
                found |= {name: tuple(filter(None, choices.split(r"\|"))) for name, _, choices in options}
    return found


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_the_reference_has_the_command_with_exactly_its_options_and_choices(command):
    assert command in [row[0].strip("`").split()[0] for row in rows(read("docs/commands.md").split("\n## ")[0])]
    assert listed(command) == declared(command)


def test_the_reference_has_every_function_and_bundled_recipe():
    functions = {name for name in paredown.__all__ if name.islower() and not name.startswith("_")}
    assert functions <= {name for row in rows(read("docs/commands.md").split("## Python")[1]) for name in code(row[0])}
    assert {name for row in rows(read("docs/recipes.md")) for name in code(row[0])} == bundled().keys()


@pytest.mark.parametrize("page", [page for page in PAGES if page != BENCHMARKS])
def test_every_option_in_the_text_exists(page):
    spans = [child.content for token in tokens(page) for child in token.children or () if child.type == "code_inline"]
    named = {name for span in spans if re.match("--|paredown ", span) for name in re.findall(r"--[a-z][a-z-]*", span)}
    assert named <= {"--help", "--version"}.union(*map(declared, cli._COMMANDS))


def test_the_support_table_has_every_family():
    table = [(name, row) for row in rows(read("docs/support.md")) for name in code(row[0])]
    registered = {*FAMILIES, *IMAGE_FAMILIES, *LAYOUTS, *convnets._STAGES}
    assert {name for name, _ in table} - {"model_type", "nn.Module"} == registered
    for name, family in FAMILIES.items():
        assert dict(table)[name][2] == ("channels or rotation" if family.rotates else "channels"), name
    classes = {(name, kind) for name, row in table if name in IMAGE_FAMILIES for kind in code(row[1])}
    assert classes == {(name, kind) for name, kinds in IMAGE_FAMILIES.items() for kind in kinds}


def test_troubleshooting_quotes_real_messages():
    nodes = (node for file in ROOT.glob("src/**/*.py") for node in ast.walk(ast.parse(file.read_bytes())))
    said = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    quoted = [
        part.strip() for quote in re.findall(r"\*(.+?)\*", read("docs/troubleshooting.md")) for part in quote.split("…")
    ]
    assert quoted and [part for part in quoted if part not in said] == []


def anchors(page):
    """As GitHub makes them."""
    parsed = tokens(page)
    titles = (parsed[at + 1].content for at, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    children = (child for token in tokens(page) for child in token.children or ())
    targets = (child.attrs.get("href") or child.attrs.get("src") for child in children)
    return [target for target in targets if target and "://" not in target]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for name, _, anchor in (link.partition("#") for link in links(page)):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - set(links("README.md")) == {"README.md"}


def test_the_chinese_readme_has_the_same_commands_figures_and_links():
    def numbers(page):
        return sorted(re.findall(r"[0-9]+(?:[.,][0-9]+)*%?", read(page)))

    assert blocks("README.zh.md") == blocks("README.md")
    assert numbers("README.zh.md") == numbers("README.md")
    assert links("README.zh.md") == [link.replace("README.zh", "README") for link in links("README.md")]
