"""`lampwork serve`, through the `openai` client."""

import contextlib
import http.client
import io
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile
import transformers

import lampwork as lw
from tests.generation import models
from tests.generation.models import prompt
from tests.packaging.zips import ONE_TARGET

HELLO = [{"role": "user", "content": "Hello"}]
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, transformers=None)\n"


@contextlib.contextmanager
def serving(*words, prelude="", **environment):
    command = [
        sys.executable,
        "-c",
        f"{prelude}from lampwork.cli.app import app; app()",
        "serve",
        *map(str, words),
        "--port",
        "0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            with openai.OpenAI(
                base_url=process.stdout.readline().split()[-1], api_key="sesame", max_retries=0
            ) as client:
                yield client
        finally:
            process.terminate()


def ask(client, path, body=None, **headers):
    """Without the client's own checks. Returns the status and the JSON."""
    with contextlib.closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        return (response := connection.getresponse()).status, json.loads(response.read())


def wait_until(client, **state):
    for _ in range(3000):
        if state.items() <= ask(client, "/health")[1].items():
            return
        time.sleep(0.01)
    pytest.fail(f"the server never had {state}")


@pytest.fixture(scope="module")
def client(llama_package):
    with serving(llama_package, prelude=WITHOUT_TORCH) as client:
        yield client


def test_a_chat_is_the_generators(client, chat):
    (model,), expected = client.models.list(), chat.generate(HELLO, max_new_tokens=20, temperature=0.9, seed=4)
    asked = {
        "model": client.models.retrieve(model.id).id,
        "messages": HELLO,
        "max_tokens": 20,
        "temperature": 0.9,
        "seed": 4,
    }
    whole = client.chat.completions.create(**asked)
    assert (client.base_url.host, whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        "127.0.0.1",
        expected.text,
        "length",
    )
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        assert stream.current_completion_snapshot.choices[0].message.role == "assistant"
    assert "".join(one.choices[0].delta.content for one in chunks[:-1]) == expected.text
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.total_tokens) == (
        "length",
        expected.prompt_tokens + 20,
    )
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == expected.prompt_tokens - 1


def test_completions_of_several_prompts(client, chat):
    found = client.completions.create(model="any", prompt=["a", "b c"], n=2, temperature=1, seed=7)
    expected = [
        chat.generate(one, max_new_tokens=16, temperature=1, seed=seed).text for one in ("a", "b c") for seed in (7, 8)
    ]
    assert ([one.text for one in found.choices], found.usage.prompt_tokens, found.usage.completion_tokens) == (
        expected,
        4,
        64,
    )
    chunks = client.completions.create(model="any", prompt=prompt(5), stream=True, logit_bias={"70": 100})
    assert "".join(one.choices[0].text for one in chunks) == 16 * models.tokenizer().decode([70])


def test_a_response_format(client):
    form = {
        "type": "json_schema",
        "json_schema": {"name": "it", "schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
    }
    found = client.chat.completions.create(model="any", messages=HELLO, response_format=form).choices[0]
    assert (found.finish_reason, type(json.loads(found.message.content))) == ("stop", list)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"messages": [{"role": "user", "content": "x" * 400}]}, 400, "from 1 to 256"),
        ({"messages": [{"role": "user", "content": "x" * 400}], "stream": True}, 400, "from 1 to 256"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user"}]}, 400, "content"),
        ({"messages": HELLO, "temperature": -1}, 400, "temperature"),
        ({"messages": HELLO, "top_p": float("nan")}, 400, "top_p"),
        ({"messages": HELLO, "max_tokens": "many"}, 400, "max_tokens"),
        ({"messages": HELLO, "colour": 1}, 400, "colour is not supported"),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, 400, "tools"),
        ({"messages": HELLO, "response_format": {"type": "json_schema"}}, 400, "no json_schema"),
        (b"{", 400, "JSON"),
        (b"[" * 10**5, 400, "JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests(client, body, status, words):
    found, answer = ask(client, "/v1/chat/completions", body if isinstance(body, bytes) else json.dumps(body))
    assert (found, words in answer["error"]["message"]) == (status, True), answer


def test_what_is_too_large_or_not_for_this_server(client):
    assert ask(client, "/v1/completions", b"", **{"Content-Length": str(10**10)})[0] == 413
    assert ask(client, "/v1/completions", iter([b" " * 2**20] * 4 + [b"{}"]))[0] == 413
    assert (
        ask(client, "/v1/models", Host="rebound.example")[0]
        == ask(client, "/v1/models", Origin="https://page.example")[0]
        == 403
    )
    assert ask(client, "/v1/absent")[0] == 404
    with pytest.raises(openai.BadRequestError, match="no model here can make embeddings"):
        client.embeddings.create(model="any", input="a")


def test_a_key_a_full_queue_and_clients_that_leave(llama_package, tmp_path):
    held = f"""
import pathlib, time
from lampwork.generation.steps import Steps
def run(*given, run=Steps.run):
    while not pathlib.Path({str(tmp_path / "go")!r}).exists(): time.sleep(0.01)
    return run(*given)
Steps.run = run
"""
    with serving(llama_package, "--max-queue", 1, prelude=held, LAMPWORK_API_KEY="sesame") as client:
        assert [ask(client, "/v1/models", Authorization=key)[0] for key in ("", "Bearer sésame", "Bearer sesame")] == [
            401,
            401,
            200,
        ]
        with contextlib.ExitStack() as leaving:
            for number, streams in enumerate((True, False, True)):
                body = json.dumps({"prompt": prompt(200, number), "max_tokens": 50, "stream": streams})
                head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n"
                head += "Authorization: Bearer sesame"
                connection = leaving.enter_context(
                    socket.create_connection((client.base_url.host, client.base_url.port))
                )
                connection.sendall(f"{head}\r\n\r\n{body}".encode())
            wait_until(client, running=2, waiting=1)
            with pytest.raises(openai.RateLimitError):
                client.completions.create(model="any", prompt=prompt(200))
        ask(client, "/health")  # by now the server has heard that they left
        (tmp_path / "go").touch()
        wait_until(client, running=0, waiting=0, pages_in_use=0)
        assert ask(client, "/health")[1]["pages_kept"] <= 26  # no reply went on after its prompt


def test_many_clients_get_their_own_replies(client, chat):
    def complete(number):
        chunks = client.completions.create(
            model="any", prompt=prompt(5 + 3 * number, number % 7), max_tokens=40, stream=True
        )
        with chunks:
            return next(chunks).choices[0].text if number % 4 == 0 else "".join(one.choices[0].text for one in chunks)

    with ThreadPoolExecutor(16) as pool:
        texts = list(pool.map(complete, range(48)))
    for number, text in enumerate(texts):
        expected = chat.generate(prompt(5 + 3 * number, number % 7), max_new_tokens=40).text
        assert text == (expected if number % 4 else expected[: len(text)])
    wait_until(client, running=0, pages_in_use=0)


@pytest.mark.slow
def test_speech_and_embeddings(tmp_path):
    from sentence_transformers import SentenceTransformer

    ears = lw.generator(models.whisper(), models.tokenizer(), max_length=16)
    config = transformers.BertConfig(
        vocab_size=300, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=64
    )
    for part in (transformers.BertModel(config), models.tokenizer()):
        part.save_pretrained(tmp_path / "encoder")
    waveform, texts = np.sin(np.arange(9000) ** 1.3 / 50).astype(np.float32), ["a longer text", "b", "in between"]
    soundfile.write(file := io.BytesIO(), np.stack([waveform] * 2, 1), 16000, "FLOAT", format="WAV")
    with serving(ears.export(tmp_path / "ears.lwp", targets=ONE_TARGET), tmp_path / "encoder") as client:
        asked, expected = (
            {"model": "any", "file": ("a.wav", file.getvalue()), "language": "de"},
            ears.generate(waveform, language="de").text,
        )
        assert client.audio.transcriptions.create(**asked).text == expected.strip()
        *deltas, done = client.audio.transcriptions.create(**asked, stream=True)
        assert ("".join(one.delta for one in deltas), done.usage.output_tokens) == (expected, 12)
        with pytest.raises(openai.BadRequestError, match="cannot be read"):
            client.audio.transcriptions.create(model="any", file=("a.wav", b"words"))

        vectors = [one.embedding for one in client.embeddings.create(model="encoder", input=texts).data]
        plain = SentenceTransformer(str(tmp_path / "encoder")).encode(texts, normalize_embeddings=True)
        np.testing.assert_allclose(vectors, plain, atol=1e-5)
        with pytest.raises(openai.BadRequestError, match="limit of 64 tokens"):
            client.embeddings.create(model="encoder", input="x" * 80)
