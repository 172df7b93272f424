"""A generator as one file: without torch, from C, and through the command."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lampwork as lw
from tests.generation import models
from tests.generation.models import build, eager, prompt
from tests.packaging import c_caller
from tests.packaging.zips import ONE_TARGET

EXAMPLE = Path(__file__).parents[2] / "examples/generate_tokens.c"
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, transformers=None)\n"


def command(*words, input=None):
    script = WITHOUT_TORCH + "from lampwork.cli.app import app; app()"
    return subprocess.run(
        [sys.executable, "-c", script, *words],
        input=input,
        capture_output=True,
        text=True,
        env=os.environ | {"PATH": ""},
    )


def without_control_characters(text):
    """Rich drops those that move the cursor."""
    return re.sub("[\\x00-\\x08\\x0b-\\x1f\\x7f-\\x9f]", "?", re.sub("[\\a\\b\\v\\f\\r]", "", text))


def from_c(program, package, prompts, *arguments):
    lines = "".join(f"{' '.join(map(str, one))}\n" for one in prompts)
    done = subprocess.run([program, package, *map(str, arguments)], input=lines, capture_output=True, text=True)
    return [list(map(int, line.split())) for line in done.stdout.splitlines()], done.stderr


def test_chat_needs_no_torch_and_no_compiler(chat, llama_package):
    def reply(*texts):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        return chat.generate(messages, max_new_tokens=9).text

    done = command("chat", llama_package, "--max-new-tokens", "9", input=f"Hi\n\nAnd?\n{'x' * 300}\n/reset\nHi\n")
    expected = "".join(f"{one}\n" for one in (reply("Hi"), reply("Hi", reply("Hi"), "And?"), reply("Hi")))
    assert (done.returncode, done.stdout) == (0, without_control_characters(expected))
    assert "must have from 1 to 256" in done.stderr
    assert "was settled when" in command("chat", llama_package, "--quantize", "int8").stderr
    assert "generates text" in command("run", llama_package).stderr


def test_the_command_exports_a_folder(llama, chat, tmp_path):
    from typer.testing import CliRunner

    from lampwork.cli.app import app

    llama.save_pretrained(tmp_path / "tiny")
    models.tokenizer().save_pretrained(tmp_path / "tiny")
    words = [tmp_path / "tiny", "--generate", "--max-length", 256, "-o", tmp_path / "a.lwp", "--target", *ONE_TARGET]
    assert CliRunner().invoke(app, ["export", *map(str, words)]).exit_code == 0
    again = lw.load(lw.load(tmp_path / "a.lwp").export(tmp_path / "b.lwp"))
    assert (tmp_path / "a.lwp").read_bytes() == (tmp_path / "b.lwp").read_bytes()
    assert (again.name, again.generate("Hi", max_new_tokens=9)) == ("tiny", chat.generate("Hi", max_new_tokens=9))


def test_tokens_from_c(llama, llama_package, tmp_path):
    program = c_caller.build(EXAMPLE, llama_package, tmp_path, c_caller.SANITISED, "generate.c")
    prompts = [prompt(40), prompt(40)[:19] + prompt(3, 1), prompt(1), prompt(250)]
    assert from_c(program, llama_package, prompts, 9) == (
        [eager(llama, one, min(9, 256 - len(one))) for one in prompts],
        "",
    )
    (sampled,), _ = from_c(program, llama_package, prompts[:1], 30, 5, 2)
    assert sampled != eager(llama, prompts[0], 30)
    for length in (0, 10, 29):
        best = eager(llama, prompts[0] + sampled[:length], 1)
        assert sampled[length : length + 1] in (
            best,
            eager(llama, prompts[0] + sampled[:length], 1, suppress_tokens=best),
        )
    assert "ValueError: the prompt has a token" in from_c(program, llama_package, [[300]])[1]
    assert "ValueError: the prompt is empty, or has more" in from_c(program, llama_package, [prompt(257)])[1]


@pytest.mark.parametrize("name", ["lfm2", "bart", "t5"])
def test_other_kinds_of_model_from_c(name, tmp_path):
    model = build(name)
    package = lw.generator(model, max_length=128).export(tmp_path / "model.lwp", targets=ONE_TARGET)
    program = c_caller.build(EXAMPLE, package, tmp_path, ["cc"], "generate.c")
    prompts = [prompt(20), prompt(20) + eager(model, prompt(20), 9) + prompt(4, 1), prompt(7)]
    assert from_c(program, package, prompts, 9) == ([eager(model, one, 9) for one in prompts], "")


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="it was built for x86-64 Linux")
def test_a_stored_generator_opens():
    """The file must load for ever, so never write it again. The tokens are those that eager gave its model."""
    reply = lw.load(Path(__file__).with_name("stored_llama.lwp")).generate(
        [{"role": "user", "content": "Hello"}], max_new_tokens=6
    )
    assert reply.tokens == [77, 144, 112, 223, 250, 217]
