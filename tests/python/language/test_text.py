"""Text in and out: tokenizers, chats, stop strings, and `opsmith generate`."""

import io
import re

import pytest
import torch

from opsmith import LanguageModel
from opsmith._language.text import Spelling, Text
from opsmith.cli import main
from support.language_models import byte_tokenizer, piece_tokenizer, stock_answers, stock_logits

pytestmark = pytest.mark.usefixtures("one_thread")

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüße?"}]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def stock_text(talker, prompt, count):
    tokenizer = byte_tokenizer()
    if isinstance(prompt, str):
        ids = tokenizer(prompt).input_ids
    else:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True).input_ids
    (answer,) = stock_answers(talker.oracle, ids, count, [2])
    return tokenizer.decode(answer, skip_special_tokens=True)


def spelled(tokenizer, prompt, answer, stops=()):
    """The pieces of text that come when a model answers so."""
    before, ids = (tokenizer(text).input_ids for text in (prompt, prompt + answer))
    spelling, pieces = Spelling(Text.of(tokenizer), before, stops), []
    for at in range(len(before), len(ids)):
        pieces.append(spelling.add([ids[at]], at == len(ids) - 1))
        if spelling.stopped:
            break
    return pieces


def test_texts_and_chats_give_the_text_of_transformers(talker):
    lm, prompts = talker.open(), ["Hello", "", "日本語 🙂", CHAT]
    expected = [stock_text(talker, prompt, 30) for prompt in prompts]
    assert lm.generate(prompts, 30) == expected
    assert [lm.generate(prompt, 30) for prompt in prompts] == expected
    assert ["".join(lm.stream(prompt, 30)) for prompt in prompts] == expected
    assert lm.tokenizer("Hello").input_ids == byte_tokenizer()("Hello").input_ids
    assert torch.equal(lm.logits("Hello"), lm.logits(lm.tokenizer("Hello").input_ids))


def test_text_is_that_of_the_ids_even_when_they_are_not_utf8(talker):
    lm, options = talker.open(), {"temperature": 2.0, "samples": 40, "seed": 0}
    answers = lm.generate(lm.tokenizer("Hi").input_ids, 40, **options)
    expected = [byte_tokenizer().decode(ids, skip_special_tokens=True) for ids in answers]
    assert lm.generate("Hi", 40, **options) == expected


def test_a_stop_string_ends_only_its_own_sample(talker):
    lm, options = talker.open(), {"temperature": 2.0, "seed": 0, "stop_tokens": []}
    whole = lm.generate("Hi", 100, samples=3, **options)
    stop = re.search(r"[ -~]{3}", whole[0][5:])[0]
    before = lm.statistics().computed_tokens
    texts = lm.generate("Hi", 100, samples=3, stop=stop, **options)
    assert texts == [text.partition(stop)[0] for text in whole]
    assert lm.statistics().computed_tokens - before < before
    assert "".join(lm.stream("Hi", 100, stop=["never", stop], **options)) == texts[0]
    ids = lm.generate(lm.tokenizer("Hi").input_ids, 100, stop=stop, **options)
    assert lm.tokenizer.decode(ids, skip_special_tokens=True) == texts[0] + stop


@pytest.mark.parametrize("make", [byte_tokenizer, piece_tokenizer])
@pytest.mark.parametrize("prompt", ["say", "日本語", "é🙂é", "語\n\n"])
@pytest.mark.parametrize("answer", [" a  tea", "語です 🙂 a", "\n\né"])
def test_pieces_are_whole_characters_with_their_spaces(make, prompt, answer):
    assert "".join(spelled(make(), prompt, answer)) == answer


@pytest.mark.parametrize("make", [byte_tokenizer, piece_tokenizer])
@pytest.mark.parametrize(
    ("answer", "stops", "expected"),
    [
        ("one two three", ["e t"], "on"),
        ("aaab c", ["aab"], "a"),
        ("日本語です", ["語で"], "日本"),
        ("one two", ["two!"], "one two"),
        ("one two", ["two", "ne"], "o"),
        ("one", ["say", "yo"], "one"),
    ],
)
def test_stop_strings_across_tokens(make, answer, stops, expected):
    assert "".join(spelled(make(), "say", answer, stops)) == expected


def test_only_what_may_start_a_stop_string_is_held_back():
    assert spelled(byte_tokenizer(), "say", "xabéy", ["abc"]) == ["x", "", "", "", "abé", "y"]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "tool", "content": ""}], "there are no tools"),
        ([{"content": "Hi"}], "a message has a role"),
        ([CHAT[0], "Hi"], "a message has a role"),
        ("\udc80", "surrogate"),
        ([5, -1], "token 1 of the prompt is -1"),
    ],
)
def test_bad_text(talker, prompt, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        talker.open().generate(prompt, stop="x")


def test_a_special_token_is_a_stop_too(talker):
    lm, options = talker.open(), {"temperature": 5.0, "seed": 0, "samples": 9}
    stopped = lm.generate("Hi", 200, stop="<unk>", stop_tokens=[], **options)
    assert stopped == lm.generate("Hi", 200, stop_tokens=[0], **options)
    assert stopped != lm.generate("Hi", 200, stop_tokens=[], **options)
    with pytest.raises(ValueError, match="Give that token alone"):
        lm.generate("Hi", stop="</s>\n")


def test_beams_refuse_stop_strings(talker):
    with pytest.raises(ValueError, match="takes stop_tokens"):
        talker.open().generate("Hi", beams=2, stop=".")


def test_a_chat_needs_a_template():
    with pytest.raises(ValueError, match="no chat template"):
        Text.of(piece_tokenizer()).ids_of(CHAT)


def shown(text):
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", "", text) + "\n"


def test_the_command_continues_a_prompt(talker, capsys):
    assert main(["generate", str(talker.file), "--raw", "Hello", "--max-new-tokens", "60"]) == 0
    out, report = capsys.readouterr()
    assert out == shown(stock_text(talker, "Hello", 60))
    assert re.fullmatch(r"\[6 tokens of prompt at \d+ tokens/s, \d+ new at .* tokens/s\]\n", report)


def test_the_command_chats(talker, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Grüße?\n\nMore\n"))
    assert main(["generate", str(talker.file), "--system=Be brief.", "--max-new-tokens=9"]) == 0
    first = stock_text(talker, CHAT, 9)
    more = [{"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    assert capsys.readouterr().out == shown(first) + shown(stock_text(talker, CHAT + more, 9))


def test_a_typed_chat_outlives_bad_lines_and_ctrl_c(talker, capsys, monkeypatch):
    def interrupted_once(*arguments, **options):
        monkeypatch.setattr(LanguageModel, "stream", stream)
        yield "Half"
        raise KeyboardInterrupt

    stream, typed = LanguageModel.stream, io.StringIO(f"One\n{'x' * 600}\ncaf\udce9\nTwo\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    monkeypatch.setattr(LanguageModel, "stream", interrupted_once)
    assert main(["generate", str(talker.file), "--max-new-tokens=9"]) == 0
    turns = zip(("user", "assistant", "user"), ("One", "Half", "Two"), strict=True)
    answer = stock_text(talker, [{"role": role, "content": text} for role, text in turns], 9)
    out, errors = capsys.readouterr()
    assert out.endswith(f"> {shown(answer)}> ")
    assert re.search("9 new ones do not fit.*not UTF-8", errors, re.DOTALL)


def test_the_command_cuts_an_answer_short_at_the_end_of_the_context(talker, capsys):
    assert main(["generate", str(talker.file), "x" * 508, "--raw"]) == 0
    assert capsys.readouterr().out == shown(stock_text(talker, "x" * 508, 4))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", "--temperature=-1"], "temperature must"),
        (["Hi", "--max-new-tokens=-1"], "max_new_tokens must"),
        (["Hi", "--raw", "--system=x"], "--system needs"),
        (["Hi", "--weights=int4"], "formats are fixed"),
        (["Hi", "--threads=0"], "--threads must"),
        (["x" * 600], "context of 512"),
    ],
)
def test_the_commands_errors(talker, capsys, arguments, message):
    assert main(["generate", str(talker.file), *arguments]) == 1
    assert message in capsys.readouterr().err


def test_the_command_needs_a_model_with_a_tokenizer(saved, tmp_path, capsys):
    for model, message in ((saved("llama").file, "no tokenizer"), (tmp_path, "config.json")):
        assert main(["generate", str(model), "Hi"]) == 1
        assert message in capsys.readouterr().err


def test_a_pretrained_model(download):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = download(AutoTokenizer.from_pretrained, SMOL)
    model = download(AutoModelForCausalLM.from_pretrained, SMOL, dtype=torch.float32)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    (answer,) = stock_answers(model, ids, 16, [tokenizer.eos_token_id])
    lm = LanguageModel.load(SMOL, cache="float32")
    assert lm.generate(chat, 16) == tokenizer.decode(answer, skip_special_tokens=True)
    torch.testing.assert_close(lm.logits(ids), stock_logits(model, ids), rtol=0, atol=2e-3)
    assert "Paris" in LanguageModel.load(SMOL, "int8").generate(chat, 16)


def test_a_pretrained_model_whose_logits_are_negative(download):
    from transformers import AutoModelForCausalLM

    model = download(AutoModelForCausalLM.from_pretrained, "distilbert/distilgpt2")
    lm = LanguageModel.load("distilbert/distilgpt2")
    ids = lm.tokenizer("Hello").input_ids
    assert [lm.generate(ids, 16)] == stock_answers(model, ids, 16, lm.stop_tokens)
