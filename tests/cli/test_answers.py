import re

import pytest

from batchloom.cli.tasks.answers import Grader, majority, number_in, usual_ks
from batchloom.results.scoring.tasks import pass_at


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("9 * 8 = <<9*8=72>>72 pens.\n#### 72", "72"),
        ("#### 1,450,000", "1450000"),
        ("#### -3\n\nQuestion: and 4 + 1?\n#### 5", "-3"),
        ("#### $-3.\nThat took 2 steps.", "-3"),
        ("#### 1. Add them\nThat makes 12", "12"),
        ("She has $1,250.00.", "1250"),
        ("It costs €7, or **£6.50**!", "6.5"),
        *((text, "-5") for text in ("-$5", "$-5", "so \u22125.", "x = -5", "(-5)")),
        *((text, "5") for text in ("10-5", "- 5", "+5", "(2)-5", "005", "1, 2,5", "so...5", "答案是5")),
        *((text, "0.75") for text in ("3/4", r"$\frac{3}{4}$", "about .75", "7.5e-1", "0.750")),
        *((text, "50") for text in ("50%", "50 cm^2", "50 m^{2}", "50km", "50 litres of H2O", "50 in version 1.2.3")),
        (r"\boxed{\$70{,}000}", "70000"),
        ("2/6", "1/3"),
        ("-0.0", "0"),
        ("123456789012345678901234567890123.5", "123456789012345678901234567890123.5"),
        pytest.param("9" * 5000, "9" * 5000, id="5000 digits"),
        *((text, None) for text in ("", "twelve", "####", "1/0")),
    ],
)
def test_the_final_number(text, number):
    assert number_in(text) == number


def test_a_pattern_says_where_the_number_is_and_need_not_fit_the_reference():
    grader = Grader(re.compile("answer is (.*)"), is_numeric=True)
    assert [grader.answer(text) for text in ("The answer is $1,000.\nIn 2 steps", "1000")] == ["1000", None]
    assert grader.expected(["2 * 500\n#### 1000", "The answer is 7\nof 8"]) == {"1000", "7"}


def test_pass_at_k():
    # Of the ten pairs among five samples, three have neither of the two right ones.
    assert [pass_at(k, 5, 2) for k in range(1, 6)] == pytest.approx([0.4, 0.7, 0.9, 1, 1])
    assert (pass_at(5, 5, 0), pass_at(1000, 2000, 1)) == (0, 0.5)
    assert (usual_ks(3), usual_ks(20)) == ([1, 2, 3], [1, 2, 4, 5, 8, 10, 16, 20])


@pytest.mark.parametrize(
    ("answers", "voted"),
    [(["1", "2", "2"], "2"), (["2", "1", "1", "2"], "2"), ([None, None, "", "", "0"], "0"), ([None, ""], None)],
)
def test_the_vote(answers, voted):
    assert majority(answers) == voted
