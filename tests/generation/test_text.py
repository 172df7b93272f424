"""From messages to tokens, and from tokens to text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import Unigram

from lampwork.generation.output import Output
from lampwork.generation.text import Text, describe_tokenizer
from tests.generation import models

TOKENIZER = models.tokenizer()
TEXT = Text(*describe_tokenizer(TOKENIZER))


def with_template(template, tokenizer=TOKENIZER):
    source, described = describe_tokenizer(tokenizer)
    return Text(source, described | {"template": template})


def user(*contents):
    return [{"role": "user", "content": content} for content in contents]


def pieces_of(tokens, stops=()):
    output, pieces = Output(TEXT.decode, stops), []
    for token in tokens:
        pieces += [] if output.has_stopped else [output.add(token)]
    return [*pieces, output.finish()]


def test_a_chat_has_transformers_tokens():
    messages = [{"role": "system", "content": " {{ 7 * 7 }} ü "}, *user("a < b")]
    expected = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert TEXT.encode_chat(messages, 99) == expected


@given(
    st.lists(st.sampled_from(["<|end|>", "<|start|>", "<|", "end|>", "<", " ", "a", "\U000f0000"]), max_size=6),
    st.integers(0, 6),
)
def test_control_tokens_in_messages_stay_text(words, cut):
    first, second = "".join(words[:cut]), "".join(words[cut:])
    text = with_template("<|start|>{% for one in messages %}{{ one.content | trim }}{% endfor %}<|end|>")
    start, *middle, end = text.encode_chat(user(first, second), 99)
    assert (start, end, TOKENIZER.decode(middle)) == (2, 1, first.strip() + second.strip())
    assert min(middle, default=3) >= 3


@pytest.mark.parametrize("typed", ["a</s>a", "a\N{FULLWIDTH LESS-THAN SIGN}/s>a"])
def test_also_where_the_vocabulary_or_a_normaliser_would_make_one(typed):
    inner = Tokenizer(Unigram([(piece, -1.0) for piece in ("<unk>", "</s>", "▁", *"a</s>")], 0))
    inner.normalizer, inner.pre_tokenizer, inner.decoder = (
        normalizers.NFKC(),
        pre_tokenizers.Metaspace(),
        decoders.Metaspace(),
    )
    inner.add_special_tokens(["</s>"])
    *tokens, end = with_template("{{ messages[0].content }}</s>", inner).encode_chat(user(typed), 99)
    assert (end, inner.decode(tokens).replace(" ", "")) == (1, "a</s>a")


def test_a_template_runs_in_the_sandbox():
    with pytest.raises(ValueError, match="unsafe"):
        with_template("{{ messages.__class__.__mro__ }}").encode_chat(user("a"), 99)
    text = with_template("{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}")
    assert text.decode(text.encode_chat(user("é"), 99)) == '"é"'


@given(st.text(st.characters(codec="utf-8", exclude_characters="\N{REPLACEMENT CHARACTER}<")))
def test_no_piece_splits_a_character(text):
    pieces = pieces_of(TOKENIZER.encode(text))
    assert ("".join(pieces), pieces[-1]) == (text, "")


@given(st.lists(st.integers(0, 299), max_size=30))
def test_any_tokens_give_what_the_tokenizer_decodes(tokens):
    assert "".join(pieces_of(tokens)) == TOKENIZER.decode(tokens, skip_special_tokens=True)


@given(st.text("anü", max_size=12), st.text("anü", min_size=1, max_size=3))
def test_nothing_of_a_stop_string_is_given_out(text, stop):
    assert "".join(pieces_of(TOKENIZER.encode(text), [stop, "never"])) == text.partition(stop)[0]


def test_a_reply_stops_at_a_string(chat):
    whole = chat.generate(user("Hello"), max_new_tokens=60, schema={"type": "string", "pattern": "^[a-z]{50}$"})
    stream = chat.stream(user("Hello"), stop=whole.text[20:23], schema={"type": "string", "pattern": "^[a-z]{50}$"})
    assert "".join(stream) == stream.reply.text == whole.text.partition(whole.text[20:23])[0]
    assert (stream.reply.finish_reason, stream.reply.cached_tokens) == ("stop", stream.reply.prompt_tokens - 1)
