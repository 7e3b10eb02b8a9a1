"""Every Python block of the manual runs: a page's blocks in order, among the objects that it takes for granted."""

import ast
import contextlib
import re
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import torchmetrics

import batchloom as bl
from benchmarks.chart import chart
from tests.hosts.trainers import arguments
from tests.support import random_lengths, tiny, token_rows, word_tokenizer

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "docs/recipes.md"
PAGES = {page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")] if "```python" in page.read_text()} - {RECIPES}
# Under this heading is a whole program, which tests/hosts/test_accelerate.py launches.
LAUNCHED = "## Accelerate\n"


def given(page):
    tokenizer, is_language = (
        word_tokenizer(),
        page.stem in ("language-models", "choices", "training", "distributed", "CONTRIBUTING"),
    )
    model = tiny("llama", "ForCausalLM") if is_language else tiny("bert", "ForSequenceClassification")
    model.config.max_position_embeddings = 128 if is_language else model.config.max_position_embeddings
    rows = token_rows(random_lengths(20), **({} if is_language else {"label": lambda rng, _: rng.randrange(2)}))
    collator = bl.Collator(tokenizer, objective=bl.CausalLM() if is_language else None)
    return {
        "bl": bl,
        "torch": torch,
        "torchmetrics": torchmetrics,
        "dist": dist,
        "lightning": lightning,
        **dict.fromkeys(("rows", "data", "dataset", "train_rows", "dev_rows"), rows),
        "model": model,
        "tokenizer": tokenizer,
        "collator": collator,
        "batch": collator(rows),
        "args": arguments(),
        "logits": torch.zeros(2, 3),
        "ids": ["a", "b"],
        "tree": {"x": torch.zeros(2, 3)},
    }


def marked(page):
    downloads = "from_pretrained" in "".join(blocks(page.read_text()))
    return pytest.param(page, id=page.name, marks=[pytest.mark.real_model] * downloads)


def blocks(text):
    return re.findall(r"```python\n(.*?)```", text.partition(LAUNCHED)[0], re.DOTALL)


@pytest.mark.parametrize("page", list(map(marked, sorted(PAGES))))
def test_the_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {} if page.name == "README.md" else given(page)
    if page.stem == "distributed":
        dist.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    try:
        for number, block in enumerate(blocks(page.read_text()), 1):
            exec(compile(block, f"{page.name}, block {number}", "exec"), names)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@pytest.mark.real_model
@pytest.mark.parametrize("recipe", RECIPES.read_text().split("\n## ")[1:], ids=lambda recipe: recipe.partition("\n")[0])
def test_a_recipe_is_a_whole_program_that_prints_its_result(recipe, tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    program = "".join(blocks(recipe))
    if '"data/' in program:
        Path("data").symlink_to(request.getfixturevalue("public_data"))
    if "`torchvision`" in recipe:  # Its usual wheel does not load beside a CPU build of torch, so it may be absent.
        pytest.importorskip("timm")
    with pytest.warns(bl.BatchWarning) if "a warning says" in recipe.lower() else contextlib.nullcontext():
        exec(compile(program, "the recipe", "exec"), {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert printed
    assert not re.search(r"\bnan\b", printed)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_the_troubleshooting_headings_are_our_messages():
    trees = (ast.parse(file.read_text()) for file in ROOT.glob("src/**/*.py"))
    texts = [node.value for tree in trees for node in ast.walk(tree) if isinstance(getattr(node, "value", None), str)]
    ours = (ROOT / "docs/troubleshooting.md").read_text().partition("## From other libraries")[0]
    for heading in re.findall(r"^### (.*)", ours, re.MULTILINE):
        assert any(heading in text for text in texts), heading


def test_the_chart_shows_the_figures_of_the_page():
    assert (ROOT / "docs/benchmarks.svg").read_text() == chart(), "run: make docs"
