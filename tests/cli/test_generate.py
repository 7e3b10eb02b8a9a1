import re

import pytest

from batchloom.cli.tasks.answers import answer_in
from batchloom.results.scoring.texts import rouge_scores
from tests.cli.commands import TEXTS, figures, predicted, run, save, write_rows, write_texts
from tests.cli.references import answer, text_scores
from tests.support import POSITIONS, word_tokenizer

CHAT = "{% for m in messages %}[CLS] {{ m.role[0] }} {{ m.content }} {% endfor %}{{ ',' if add_generation_prompt }}"


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("decoder"), "llama", "ForCausalLM", word_tokenizer(chat_template=CHAT))


@pytest.fixture(scope="module")
def seq2seq(tmp_path_factory):
    return save(tmp_path_factory.mktemp("seq2seq"), "bart", "ForSeq2SeqLM")


def answers(saved, prompts, new_tokens=12, beams=1, **options):
    _, model, tokenizer = saved
    encoded = [tokenizer(prompt, **options)["input_ids"] for prompt in prompts]
    return [answer(model, tokenizer, ids, new_tokens, num_beams=beams) for ids in encoded]


def predictions(saved, data, tmp_path, *flags):
    rows = predicted(saved[0], data, tmp_path / "out", "--max-new-tokens", 12, *flags)
    return [row["prediction"] for row in rows]


def test_metrics_with_a_prompt_template(decoder, tmp_path):
    made = answers(decoder, [f"q {text}\n{{a}} {number}" for number, text in enumerate(TEXTS)])
    wanted = [f" {made[0]}", *(f"{text[2:]} and more" for text in made[1:])]
    rows = [{"Question": text, "n": number, "answer": wanted[number]} for number, text in enumerate(TEXTS)]
    flags = ["--prompt", r"q {question}\n{{a}} {n}", "--no-chat", "--max-new-tokens", 12]
    found = figures("evaluate", decoder[0], write_rows(tmp_path, rows), *flags)
    assert (found["task"], found["metrics"]) == ("generate", pytest.approx(text_scores(made, wanted), abs=1e-6))
    assert all(0 < value < 1 for value in found["metrics"].values())
    assert f"{found['unfinished_rows']} answers reached the limit of 12 new tokens" in found["said"]


def test_an_encoder_decoder_with_beams(seq2seq, tmp_path):
    assert predictions(seq2seq, write_texts(tmp_path), tmp_path, "--num-beams", 2) == answers(seq2seq, TEXTS, beams=2)


def test_the_chat_template_is_used_without_a_second_set_of_special_tokens(decoder, tmp_path):
    expected = answers(decoder, [f"[CLS] s be kind [CLS] u {text} ," for text in TEXTS], add_special_tokens=False)
    assert predictions(decoder, write_texts(tmp_path), tmp_path, "--system", "be kind") == expected
    turns = [[{"role": "system", "content": "be kind"}, {"role": "user", "content": text}] for text in TEXTS]
    assert predictions(decoder, write_rows(tmp_path, [{"messages": row} for row in turns]), tmp_path) == expected


def test_a_long_prompt_keeps_its_end_and_leaves_room(decoder, tmp_path):
    text = "abcdefg " * 10 + "z"
    ids = decoder[2](text)["input_ids"]
    expected = answer(*decoder[1:], [ids[0], *ids[-(POSITIONS - 13) :]], 12)
    assert predictions(decoder, write_texts(tmp_path, [text]), tmp_path, "--no-chat") == [expected]


def test_samples_follow_the_seed_and_not_the_batches(decoder, tmp_path):
    sample = [decoder, write_texts(tmp_path), tmp_path, "--temperature", 2]
    assert predictions(*sample) == predictions(*sample, "--batch-size", 3) != predictions(*sample, "--seed", 1)


def test_the_best_of_several_references_and_an_answer_pattern(seq2seq, tmp_path):
    made = answers(seq2seq, TEXTS[:2])
    rows = [{"text": TEXTS[0], "answers": ["0", made[0]]}, {"text": TEXTS[1], "answers": [f"0 {made[1][-1]}"]}]
    command = ["evaluate", seq2seq[0], write_rows(tmp_path, rows), "--max-new-tokens", 12]
    assert figures(*command)["metrics"]["exact_match"] == 0.5
    assert figures(*command, "--answer", r"\S")["metrics"]["exact_match"] == 1
    assert figures(*command, "--answer", "never")["metrics"]["exact_match"] == 0


def test_rouge_reads_every_script():
    assert rouge_scores("Добрый день!", ["добрый вечер"])["rouge1"] == 0.5
    assert rouge_scores("猫が好き", ["犬が好き"])["rougeL"] == 0.75


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--prompt", "no column"], 2, "names no column"),
        (["--prompt", "{text.upper}"], 3, "has no column 'text.upper'"),
        (["--prompt", "{extra}"], 3, "line 2: --prompt needs 'extra'"),
        (["--chat"], 4, "no chat template"),
        (["--max-new-tokens", POSITIONS], 2, "64 tokens in all"),
        (["--answer", "("], 2, "no regular expression"),
        ([], 3, "line 2: expected an answer"),
    ],
)
def test_mistakes(seq2seq, tmp_path, flags, code, message):
    data = write_rows(tmp_path, [{"text": "a", "answer": "b", "extra": "c"}, {"text": "d"}])
    result = run("evaluate", seq2seq[0], data, *flags)
    assert (result.exit_code, message in result.stderr) == (code, True)


@pytest.mark.parametrize(
    ("pattern", "one", "other", "are_equal"),
    [
        (r"-?\d+", "276,000", "40,000", False),
        (r"-?\d+", "so 276,000.", "#### 276000", True),
        (r"-?\d+", "-1,000", "1,000", False),
        (r"-?\d+", "3.5", "7.5", False),
        (r"-?\d+", "$18.00", "18", True),
        (r"-?\d+", "1, 2,3", "3", True),
        (r"-?\d+", "12345678901234567891", "12345678901234567892", False),
        (r"#### (\d+)", "#### 276,000", "#### 276,500", False),
        (r"[\d,.]+", "it is 1,200.", "1200", True),
        (r"(\d+)\.\d+", "3.5", "3.7", True),
        (r"[\d.]+", "1.2.3", "1.2.30", False),
        (r"\b[A-D]\b", "A, no: B", "B", True),
    ],
)
def test_an_answer_that_is_a_number_is_compared_whole_and_by_value(pattern, one, other, are_equal):
    found = [answer_in(text, re.compile(pattern)) for text in (one, other)]
    assert None not in found and (found[0] == found[1]) == are_equal
