"""What counts as a secret, and what only looks like one."""

from pathlib import Path

import pytest

from tuner.secrets import redaction
from tuner.secrets.placeholders import Secrets
from tuner.secrets.redaction import LineRedactor, know, redact
from tuner.secrets.rules import Syntax, is_key_file

SHAPED = "hf_" + "MadeUp" * 6


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(redaction, "_known", {})


def test_ordinary_settings_are_no_secrets():
    config = {
        "max_tokens": 512,
        "tokenizer": "bert-base-uncased",
        "pad_token": "[PAD]",
        "eos_token": "<|endoftext|>",
        "mask_token": "extra_id_0",
        "token": "cls",
        "key_dim": 64,
        "sort_key": "validation_accuracy_top5",
        "session_key": "session_id",
        "use_auth_token": True,
        "hf_token": "${oc.env:HF_TOKEN}",
        "password": "",
        "credentials": "keys/account.json",
        "forward_pass": "fused",
        "repository": "ssh://git@example.test/me/models",
        "data": "https://example.test:8080/me@work?split=train",
        "model": "sk-learn-random-forest-baseline",
    }
    assert Secrets().take(config, "base") == config
    log = "loss_per_token=2.345678901 first_token=12.345ms max_tokens: 100000000\n    login(token=config.hf_token)\n"
    assert redact(log) == log


@pytest.mark.parametrize(
    ("config", "taken"),
    [
        ({"db": {"password": "abc"}}, {"db": {"password": "<secret:base.db.password>"}}),
        ({"password": 20240101}, {"password": "<secret:base.password>"}),
        ({"wandbApiKey": "made-up"}, {"wandbApiKey": "<secret:base.wandbApiKey>"}),
        ({"api_keys": ["one", "two"]}, {"api_keys": ["<secret:base.api_keys.0>", "<secret:base.api_keys.1>"]}),
        (
            {"allocate|token": {"choice": ["made-up-1"]}},
            {"allocate|token": {"choice": ["<secret:base.token.choice.0>"]}},
        ),
        ({"login": SHAPED}, {"login": "<secret:base.login>"}),
        ({"url": "postgres://me:p@ss/w rd@host/db"}, {"url": "postgres://<secret:base.url>@host/db"}),
        ({"url": "https://host/a?sig=x%2Fy&b=1"}, {"url": "https://host/a?sig=<secret:base.url>&b=1"}),
        ({"header": "Bearer madeUp12345"}, {"header": "Bearer <secret:base.header>"}),
    ],
    ids=str,
)
def test_a_secret_is_taken_out_and_put_back_exactly(config, taken):
    secrets = Secrets()
    assert secrets.take(config, "base") == taken
    assert secrets.take(taken, "base") == taken
    assert secrets.fill(taken) == config


def test_a_short_or_public_value_garbles_no_output():
    variables = {"DEBUG": "1", "API_KEY": "true", "DATASET": "cifar100", "DATA": "/data/images", "LOGIN": "made-up-1"}
    parts = Secrets().take_from_search({"base": {"password": "loss", "dataset": "cifar100"}}, variables)
    assert parts == {"base": {"password": "<secret:base.password>", "dataset": "cifar100"}}
    assert redact("1 true cifar100 /data/images loss made-up-1") == "1 true cifar100 /data/images loss <secret:LOGIN>"


def test_a_secret_is_found_across_pieces_of_output_and_in_other_spellings():
    know("password", 'made/up"1')
    redactor = LineRedactor()
    output = b'a made/up"1 \xff\rmade%2Fup%221\n{"b": "made/up\\"1"}'
    redacted = b"".join(redactor.feed(bytes([byte])) for byte in output) + redactor.finish()
    assert redacted == b'a <secret:password> \xff\r<secret:password>\n{"b": "<secret:password>"}'


def test_a_files_secrets_are_found_again_after_they_and_the_file_have_changed():
    source = 'API_KEY = "{}"\nother = dict(api_key="{}", token=args.token)\nlogin("{}")\n'
    redacted = Secrets().take_from_file(source.format("made-up-1", "made-up-2", SHAPED), "train.py", Syntax.CODE)
    assert redacted == source.format(
        "<secret:train.py:API_KEY>", "<secret:train.py:api_key>", "<secret:train.py:login>"
    )
    again = Secrets()
    again.find_in_file(redacted, "import os\n" + source.format("new-1", "new-2", "new-3"))
    assert again.fill(redacted) == source.format("new-1", "new-2", "new-3")


def test_key_files_are_known_by_name():
    key_files = ["kaggle.json", "hf_token.txt", "api_key.txt", "wandb_key", ".env", "server.pem", "db_password"]
    others = ["tokens.txt", "tokenizer.json", "special_tokens_map.json", "answer_key.txt", "api_key.py", "keys.json"]
    assert [name for name in key_files + others if is_key_file(Path(name))] == key_files
