"""A newcomer's usual mistakes get advice that leads somewhere, and never a plausible result."""

import pytest

import batchloom as bl
from batchloom.hf import Trainer
from tests.hosts.trainers import ONE_STEP, arguments
from tests.support import choice_rows, tiny, token_rows, word_tokenizer

TOKENIZER = word_tokenizer(eos_token="[SEP]")
PLAIN, CAUSAL = bl.Collator(TOKENIZER), bl.Collator(TOKENIZER, objective=bl.CausalLM())
UNANSWERED = [{"prompt": "a b", "response": "c"}, {"prompt": "b", "response": "a"}]


@pytest.fixture
def model():
    return tiny("gpt2", "ForCausalLM")


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize("share", [None, False])
def test_text_that_is_not_encoded_is_not_generated_from(model, number, share):
    with pytest.raises(bl.BatchError, match=r"nothing to generate from.*encode\(\)"):
        list(bl.predict(model, UNANSWERED[:number], PLAIN, step=bl.Generate(3), share=share))


def test_a_run_that_gives_nothing_says_so(model):
    with pytest.warns(bl.BatchWarning, match="neither kept nor scored"):
        bl.evaluate(model, token_rows([3]), PLAIN, step=bl.Generate(3))
    with pytest.warns(bl.BatchWarning, match="no row has a token to score"):
        bl.evaluate(model, bl.encode(UNANSWERED, TOKENIZER), CAUSAL)


def test_so_does_training_that_learns_nothing(model):
    with pytest.warns(bl.BatchWarning, match="no label to learn from"):
        Trainer(model, arguments(**ONE_STEP), CAUSAL, bl.encode(UNANSWERED, TOKENIZER), max_tokens=64).train()


MISTAKES = {
    r"objective=Choices\(\)": lambda model: bl.evaluate(model, choice_rows(2), PLAIN),
    r"choices need Choices\(\)": lambda model: bl.evaluate(model, choice_rows(2), CAUSAL),
    r"Write Generate\(": lambda model: bl.evaluate(model, token_rows([3]), PLAIN, step=bl.Generate),
    "from_pretrained": lambda _: bl.evaluate("gpt2", token_rows([3]), PLAIN),
    "takes an objective": lambda _: bl.Collator(objective="choices"),
    "Rename the column": lambda _: bl.encode([{"question": "a", "choices": ["b", "c"]}], TOKENIZER),
}


@pytest.mark.filterwarnings("ignore:the fields")
@pytest.mark.parametrize("advice", MISTAKES)
def test_the_advice_names_the_cause(model, advice):
    with pytest.raises(bl.BatchError, match=advice):
        MISTAKES[advice](model)
