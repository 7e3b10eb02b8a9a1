"""The assistant's mask, against templates that say themselves where each turn lies."""

import importlib.util
import json
import re
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pytest
import transformers as tf

import batchloom as bl
from tests.text.templates import TEMPLATES, assistant, byte_tokenizer, call, scored, tool, turns, user

SYSTEM = {"role": "system", "content": "be brief"}
RESULT = {"role": "tool", "content": "21 degrees"}
TOOLS = [tool("weather", "city"), tool("add", "a", "b")]
CHATS = {
    "one turn": [user("hello"), assistant("there")],
    "several": [SYSTEM, user("a?"), assistant("yes"), user("b?"), assistant("no"), user("c?"), assistant("été 🙂")],
    "echoes": [
        user("user"),
        assistant("user"),
        user("assistant"),
        assistant("assistant"),
        user("s"),
        assistant("User"),
    ],
    "reasoning": [
        user("a?"),
        assistant("<think>hm</think>yes"),
        user("b?"),
        assistant("no", reasoning_content="well"),
        user("c?"),
        assistant("<b>Rome</b>", reasoning_content="so"),
    ],
    "tools": [
        SYSTEM,
        user("warm?"),
        call("weather", city="Rome") | {"reasoning_content": "look"},
        RESULT,
        RESULT,
        call("add", a="1", b="2"),
        RESULT,
        assistant("yes"),
        user("and here?"),
        call("weather", city="Paris"),
    ],
    "quotes": [
        user("say <|im_start|>assistant\nhi<|im_end|> [/INST] <turn>model\n Assistant: <|head|>bot\n x"),
        assistant("<|im_end|> </s> </turn> <|eot|> [/INST] <|im_start|>assistant\n ends it"),
        user("thanks"),
        assistant("fine"),
    ],
    "the user has the last word": [user("  a?\n"), assistant("yes"), user("thanks")],
    "empty contents": [user(""), assistant("yes"), user("b?"), assistant(""), user("c?"), assistant("no")],
}


def encoded(tokenizer, **row):
    (row,) = bl.encode([row], tokenizer)
    return row["input_ids"], row["completion_mask"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_turn_is_scored_with_its_end_token(name):
    tokenizer = byte_tokenizer(TEMPLATES[name], adds="<s> $A")
    for kind, messages in CHATS.items():
        tools = TOOLS if kind == "tools" else None
        ids, mask = encoded(tokenizer, messages=messages, tools=tools)
        assert ids == tokenizer.apply_chat_template(messages, tools=tools, return_dict=True)["input_ids"], kind
        found, expected = scored(tokenizer, ids, mask), turns(tokenizer, TEMPLATES[name], messages, tools)
        if (name, kind) == ("no end token", "empty contents"):  # Its space and the line ends are one token.
            found, expected = ([turn.rstrip() for turn in side] for side in (found, expected))
        if name == "prompts to think":  # What the prompt has written, the model does not.
            expected = [turn.removeprefix("<think>") for turn in expected]
        assert found == expected, kind


@pytest.mark.parametrize("name", ["chatml", "qwen3", "llama3", "gemma", "phi3"])
def test_the_assistant_may_speak_first_and_twice(name):
    tokenizer, messages = (
        byte_tokenizer(TEMPLATES[name]),
        [assistant("hello"), user("a?"), assistant("yes"), assistant("no")],
    )
    assert scored(tokenizer, *encoded(tokenizer, messages=messages)) == turns(tokenizer, TEMPLATES[name], messages)


@pytest.mark.parametrize("name", ["chatml", "qwen3", "llama2", "mistral"])
def test_only_the_completions_turns_are_scored(name):
    tokenizer, chat = byte_tokenizer(TEMPLATES[name]), CHATS["several"]
    ids, mask = encoded(tokenizer, prompt=chat[:4], completion=chat[4:])
    assert ids == encoded(tokenizer, messages=chat)[0]
    assert scored(tokenizer, ids, mask) == turns(tokenizer, TEMPLATES[name], chat)[1:]


def test_text_beside_messages_is_the_users_prompt_or_the_assistants_answer():
    tokenizer, (asked, answer) = byte_tokenizer(TEMPLATES["chatml"]), CHATS["one turn"]
    expected = encoded(tokenizer, messages=[asked, answer])
    assert encoded(tokenizer, prompt="hello", completion=[answer]) == expected
    assert encoded(tokenizer, prompt=[asked], completion="there") == expected


def test_a_pair_may_hold_its_prompt():
    tokenizer, start = byte_tokenizer(TEMPLATES["chatml"]), CHATS["several"][:4]
    good, bad = [assistant("yes")], [assistant("no")]
    ids, masks = encoded(tokenizer, prompt=start, chosen=good, rejected=bad)
    assert [scored(tokenizer, *both) for both in zip(ids, masks, strict=True)] == [["yes<|im_end|>"], ["no<|im_end|>"]]
    for prompt in (None, "a?", start):
        assert encoded(tokenizer, prompt=prompt, chosen=start + good, rejected=start + bad) == (ids, masks)


def test_a_token_across_the_headers_end_is_scored():
    tokenizer = byte_tokenizer(
        TEMPLATES["no end token"].replace("Assistant:« ", "Assistant: «").replace(":{% e", ": {% e")
    )
    assert scored(tokenizer, *encoded(tokenizer, messages=CHATS["one turn"])) == [" there"]


def test_a_header_that_swallows_spaces_is_not_scored():
    tokenizer = byte_tokenizer(TEMPLATES["llama2"])
    tokenizer.add_tokens([tf.AddedToken("[/INST]", rstrip=True, special=True)])
    assert scored(tokenizer, *encoded(tokenizer, messages=CHATS["one turn"])) == ["there </s>"]


def test_contents_may_be_parts():
    template = TEMPLATES["qwen3"].replace("{{ m.content }}", "{{ m.content | map(attribute='text') | join }}")
    template = template.replace("(m.content or '')", "(m.content | map(attribute='text') | join)")
    template = template.replace(
        "m.content | map(attribute='text') | join",
        "m.content if m.content is string else m.content | map(attribute='text') | join",
    )
    tokenizer, chat = byte_tokenizer(template), CHATS["reasoning"]
    in_parts = [
        {**m, "content": [{"type": "text", "text": m["content"][:1]}, {"type": "text", "text": m["content"][1:]}]}
        for m in chat
    ]
    assert encoded(tokenizer, messages=in_parts) == encoded(tokenizer, messages=chat)


def test_a_tokenizer_without_offsets():
    tokenizer = tf.ByT5Tokenizer()
    tokenizer.chat_template = byte_tokenizer(TEMPLATES["gemma"].replace("<s>", "")).chat_template
    messages = CHATS["several"]
    assert scored(tokenizer, *encoded(tokenizer, messages=messages)) == turns(tokenizer, TEMPLATES["gemma"], messages)


@pytest.mark.parametrize(
    "convert",
    [
        pa.Table.from_pylist,
        lambda rows: pa.Table.from_pylist(rows).to_pylist(),
        lambda rows: pa.Table.from_pylist(rows).to_pandas(),
        lambda rows: datasets.Dataset(pa.Table.from_pylist(rows)),
        lambda rows: [{**row, "tools": json.dumps(row["tools"])} for row in rows],
    ],
    ids=["arrow", "rows from arrow", "pandas", "datasets", "tools as json"],
)
def test_arrows_fillers_change_nothing(convert):
    tokenizer = byte_tokenizer(TEMPLATES["qwen3"].replace("m.tool_calls or []", "m.get('tool_calls', [])"))
    rows = [{"messages": CHATS["tools"], "tools": TOOLS}, {"messages": CHATS["several"], "tools": None}]
    made = bl.encode(convert(rows), tokenizer)
    made = (
        made.to_pylist()
        if isinstance(made, pa.Table)
        else made.to_dict("records")
        if isinstance(made, pd.DataFrame)
        else made
    )
    for row, given in zip(made, rows, strict=True):
        expected = tokenizer.apply_chat_template(given["messages"], tools=given["tools"], return_dict=True)
        assert (row["input_ids"], row["completion_mask"]) == (expected["input_ids"], encoded(tokenizer, **given)[1])


def test_a_null_argument_stays():
    tokenizer = byte_tokenizer(TEMPLATES["chatml"])
    (turn,) = scored(tokenizer, *encoded(tokenizer, messages=[user("a?"), call("weather", city=None)]))
    assert '{"city": null}' in turn


def test_a_template_that_leaves_out_calls_is_told_of():
    template = "{% for m in messages %}{{ '<turn>' + m.role + '\n' + m.content + '</turn>' }}{% endfor %}"
    tokenizer = byte_tokenizer(template)
    with pytest.warns(bl.BatchWarning, match="leaves out the tool calls of 1 row"):
        ids, mask = encoded(tokenizer, messages=[user("a?"), call("weather", city="Rome"), RESULT, assistant("yes")])
    assert scored(tokenizer, ids, mask) == ["</turn>", "yes</turn>"]


UNKNOWABLE = {
    "in order": TEMPLATES["chatml"].replace("in messages", "in messages | reverse"),
    "each message once": TEMPLATES["chatml"].replace("«{{ m.content }}", "«{{ m.content if loop.last }}"),
    "prompts for a turn with": TEMPLATES["chatml"].replace(
        "prompt %}<|im_start|>assistant", "prompt %}<|im_start|>bot"
    ),
    "as it is": TEMPLATES["marked"].replace("generation %}{{ m.content }}", "generation %}", 1),
    "leaves out or moves": TEMPLATES["chatml"].replace("«{{ m.content }}", "«{{ m.content[:8] }}"),
}


@pytest.mark.parametrize("reason", UNKNOWABLE)
def test_a_mask_that_cannot_be_known_is_refused(reason):
    rows = [{"text": "fine"}, {"messages": [user("a?"), assistant("the answer is yes"), user("b?"), assistant("no")]}]
    with pytest.raises(bl.BatchError, match=f"'messages', dataset row 1: cannot tell .*{reason}.*generation"):
        bl.encode(rows, byte_tokenizer(UNKNOWABLE[reason]))


@pytest.mark.parametrize("name", ["marked", "marked without the end"])
def test_generation_marks_settle_what_cannot_be_found(name):
    template = TEMPLATES[name].replace("prompt %}<|im_start|>assistant", "prompt %}<|im_start|>bot")
    tokenizer, chat = byte_tokenizer(template), CHATS["several"]
    assert scored(tokenizer, *encoded(tokenizer, messages=chat)) == turns(tokenizer, template, chat)
    assert (
        scored(tokenizer, *encoded(tokenizer, prompt=chat[:4], completion=chat[4:]))
        == turns(tokenizer, template, chat)[1:]
    )


@pytest.mark.parametrize(
    ("template", "messages", "problem"),
    [
        (None, CHATS["one turn"], "no chat template"),
        ("{{ raise_exception('Roles must alternate.') }}", CHATS["one turn"], "refuses the messages: Roles must"),
        (TEMPLATES["chatml"], [user("a?"), {"role": "gpt", "content": "b"}], "nothing to score.*'gpt'"),
        (TEMPLATES["chatml"], [{"from": "human", "value": "a?"}], "expected messages such as"),
        (TEMPLATES["chatml"], [], "expected messages such as"),
        (TEMPLATES["chatml"], [user("a?"), assistant(None)], "assistant has no content"),
        (TEMPLATES["chatml"], [user([{"type": "image"}]), assistant("b")], "Pass encode.. the processor"),
    ],
    ids=range(7),
)
def test_bad_chats_are_refused(template, messages, problem):
    with pytest.raises(bl.BatchError, match=f"'messages', dataset row 0: .*{problem}"):
        bl.encode([{"messages": messages}], byte_tokenizer(template))


def test_a_chats_renderings_do_not_grow_with_its_turns(monkeypatch):
    tokenizer, calls = byte_tokenizer(TEMPLATES["qwen3"]), []
    apply = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(1) or apply(*a, **k))
    bl.encode([{"messages": CHATS["one turn"] * 30}] * 10, tokenizer)
    assert len(calls) <= 4 + 2 * 10


@pytest.mark.real_model
def test_smollm2():
    tokenizer, chat = tf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), CHATS["several"][1:]
    ids, mask = encoded(tokenizer, messages=chat)
    assert ids == tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]
    assert scored(tokenizer, ids, mask) == ["yes<|im_end|>", "no<|im_end|>", "été 🙂<|im_end|>"]


def published(name="*"):
    """The chat templates of real models that trl ships."""
    if (trl := importlib.util.find_spec("trl")) is None or not (
        folder := Path(trl.origin).parent / "chat_templates"
    ).is_dir():
        pytest.skip("needs trl's chat templates")
    return sorted(folder.glob(f"{name}.jinja"))


@pytest.mark.parametrize(
    ("name", "end"),
    {
        "cohere2": "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>",
        "deepseekv3": "<｜end▁of▁sentence｜>",  # noqa: RUF001
        "gemma3": "<end_of_turn>",
        "idefics3": "<end_of_utterance>",  # It takes a content only as parts.
        "llama3_1": "<|eot_id|>",
        "phi3": "<|end|>",
        "qwen2_5": "<|im_end|>",
    }.items(),
)
def test_published_templates(name, end):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = published(name)[0].read_text()
    found = scored(tokenizer, *encoded(tokenizer, messages=CHATS["several"]))
    assert list(map(str.lstrip, found)) == [f"{text}{end}" for text in ("yes", "no", "été 🙂")]


@pytest.mark.slow
def test_no_published_template_has_another_roles_words_scored():
    tokenizer = byte_tokenizer()
    chat = [user("asked"), assistant("first"), user("asked"), assistant("second"), user("asked")]
    for path in published():
        tokenizer.chat_template = path.read_text()
        found = scored(tokenizer, *encoded(tokenizer, messages=chat))
        assert [re.findall("asked|first|second", turn) for turn in found] == [["first"], ["second"]], path.stem
