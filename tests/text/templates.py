"""Small tokenizers, and chat templates in the manner of well-known ones. Nothing here uses batchloom.

In each template, « and » stand around what the assistant writes. They are taken out for the tokenizer. Left in, they
give the reference.
"""

import functools
import re

import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

_CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_LAST_USER = (
    "{% set n = namespace(user=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set n.user = loop.index0 %}{% endif %}{% endfor %}"
)


def _each(assistant, other):
    either = f"{{% if m.role == 'assistant' %}}{assistant}{{% else %}}{other}{{% endif %}}"
    return "{% for m in messages %}" + either + "{% endfor %}"


def _chatml(assistant, prompt=_PROMPT):
    other = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    return _TOOLS + _each(f"<|im_start|>assistant\n{assistant}\n", other) + prompt


_SAID = "{{ m.content }}" + _CALLS
_MARKED = "{{% generation %}}{}{{% endgeneration %}}".format
TEMPLATES = {
    "chatml": _chatml(f"«{_SAID}<|im_end|>»"),
    "marked": _chatml(f"«{_MARKED(_SAID + '<|im_end|>')}»"),
    "marked without the end": _chatml(f"«{_MARKED(_SAID)}<|im_end|>»"),
    "never prompts": _chatml(f"«{_SAID}<|im_end|>»", ""),
    "always prompts": _chatml(f"«{_SAID}<|im_end|>»", "<|im_start|>assistant\n"),
    "prompts to think": _chatml(f"«{_SAID}<|im_end|>»", _PROMPT.replace("\n", "\n<think>\n")),
    # Drops the reasoning of turns before the last question, and gives the last turn some.
    "qwen3": _LAST_USER
    + _chatml(
        "«{% if loop.index0 > n.user and (loop.last or m.reasoning_content) %}"
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
        "{{ (m.content or '').split('</think>')[-1] }}" + _CALLS + "<|im_end|>»"
    ),
    "llama2": _each("« {{ m.content | trim }}" + _CALLS + " </s>»", "<s>[INST] {{ m.content | trim }} [/INST]"),
    "llama3": "<s>"
    + _each(
        "<|head|>assistant<|/head|>\n\n«{{ m.content | trim }}"
        + _CALLS
        + "{{ '<|eom|>' if m.tool_calls else '<|eot|>' }}»",
        "<|head|>{{ m.role }}<|/head|>\n\n{{ m.content | trim }}<|eot|>",
    )
    + "{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}",
    "gemma": "<s>"
    + _each(
        "<turn>model\n«{{ m.content | trim }}" + _CALLS + "</turn>»\n", "<turn>user\n{{ m.content | trim }}</turn>\n"
    )
    + "{% if add_generation_prompt %}<turn>model\n{% endif %}",
    # Moves the tools and the system message to the last question.
    "mistral": _LAST_USER
    + "<s>"
    + _each(
        "« {{ m.content | trim }}" + _CALLS + "</s>»",
        "{% if m.role == 'tool' %}[RESULT] {\"content\": {{ m.content }}}[/RESULT]{% elif m.role == 'user' %}"
        "{% if tools and loop.index0 == n.user %}[TOOLS]{{ tools | tojson }}{% endif %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% endif %}",
    ),
    # Ends the whole chat with one more token.
    "phi3": _each(f"<|head|>bot\n«{_SAID}<|eot|>»\n", "<|head|>{{ m.role }}\n{{ m.content }}<|eot|>\n")
    + "{{ '<|head|>bot\n' if add_generation_prompt else '</s>' }}",
    "another last end": _chatml("«" + _SAID + "{{ '</s>' if loop.last else '<|im_end|>' }}»"),
    "no end token": _each(f"Assistant:« {_SAID}»\n\n", "User: {{ m.content }}\n\n")
    + "{% if add_generation_prompt %}Assistant:{% endif %}",
}
_SPECIAL = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|/head|>", "<|eot|>", "<|eom|>"]
_SPECIAL += ["<turn>", "</turn>"]
_CORPUS = ["hello there\n\nthe answer is yes or no, user and assistant. Question: Answer: Paris Rome"] * 3


@functools.cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_CORPUS, trainer)
    return backend.to_str()


def byte_tokenizer(template=None, adds="$A", trims=False, **options):
    """Byte-level BPE that knows a few words. `adds` says which special tokens go around a text."""
    backend = Tokenizer.from_str(_trained())
    around = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 1), ("</s>", 2)])
    backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=trims), around])
    options = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", **options}
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, **options)
    tokenizer.chat_template = template and _as_written(re.sub("[«»]", "", template))
    return tokenizer


def _as_written(template):
    """Jinja, as transformers sets it up, would drop a line end or spaces beside a block."""
    return template.replace("%}\n", "%}{{ '' }}\n")


def turns(tokenizer, template, messages, tools=None):
    """What the assistant writes in each turn."""
    text = tokenizer.apply_chat_template(messages, tools=tools, chat_template=_as_written(template), tokenize=False)
    return re.findall("«(.*?)»", text, re.DOTALL)


def scored(tokenizer, ids, mask):
    """The text of each run of scored tokens."""
    runs = re.finditer("1+", "".join(map(str, mask)))
    assert len(ids) == len(mask)
    return [tokenizer.decode(ids[run.start() : run.end()], clean_up_tokenization_spaces=False) for run in runs]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, **arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}],
    }


def tool(name, *parameters):
    properties = {parameter: {"type": "string"} for parameter in parameters}
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}
