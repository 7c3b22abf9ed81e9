"""What counts as a secret, and what only looks like one."""

import json
from pathlib import Path

import pytest
import yaml

from tuner.record.code.snapshot import take_snapshot
from tuner.secrets import redaction
from tuner.secrets.placeholders import Secrets
from tuner.secrets.redaction import LineRedactor, know, redact
from tuner.secrets.rules import Syntax, is_key_file
from tuner.spec.search_file import load_search

SHAPED = "hf_" + "MadeUp" * 6


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(redaction, "_known", {})
    monkeypatch.setattr(redaction, "spellings", {})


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
        "model": "sk-learn-random-forest-baseline-v2",
        "instance_token": "ohwx1234",
        "model_key": "efficientnetb0",
        "s3_key": "shards/9f86d081884c7d65/train.parquet",
        "num_passwords": 10000,
        "api_key": "EMPTY",
        "openai_api_key": "OPENAI_API_KEY",
        "wandb_key": "your-api-key-here",
        "private_key": "~/.ssh/id_rsa",
        "query": "https://example.test/a?design=factorial&keyword=pelicans&max_tokens=100000",
    }
    assert Secrets().take(config, "base") == config
    log = "loss_per_token=2.345678901 first_token=12.345ms max_tokens: 100000000\n    login(token=config.hf_token)\n"
    log += "per token: val_loss=0.3123 token:acc=0.9123 acc_secret: 98.50% psnr_secret=35.21dB secret=0.012/0.034\n"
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
        ({"name": "DB_PASSWORD", "value": "abc"}, {"name": "DB_PASSWORD", "value": "<secret:base.value>"}),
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


def test_variables_that_describe_the_model_stay_in_its_files():
    variables = {"BASE": "Qwen/Qwen2.5-0.5B", "ARCH": "resnet18", "RUN_TAG": "baseline_v2", "LR": "2.5e-05"}
    secrets = Secrets()
    secrets.take_from_search({}, variables)
    assert secrets.hide(str(variables)) == redact(str(variables)) == str(variables)


def test_a_password_that_is_a_word_or_a_number_stays_in_a_vocabulary_and_in_weights():
    secrets = Secrets({"word": "sunflower", "number": "123456789"})
    model = 'sunflower\n##sunflower\n{"sunflower": 7, "sunflowers": 0.123456789}'
    assert secrets.hide(model) == model
    assert secrets.hide("sunflower") == "<secret:word>"
    assert secrets.hide('pw: sunflower\npin="123456789"') == 'pw: <secret:word>\npin="<secret:number>"'


def test_a_saved_file_loses_every_known_secret_in_any_spelling_and_gets_it_back(tmp_path):
    (tmp_path / ".env").write_text("API_KEY=MARKED-1\nHF_TOKEN=MARKED-2\n")
    redaction.know_key_file(tmp_path / ".env")
    secrets = Secrets()
    secrets.take({"password": 'MARKED"é', "url": "postgres://me:MARKED-3@host"}, "base")
    saved = json.dumps(["MARKED-1", "MARKED-2", "MARKED-3", 'MARKED"é'])
    assert "MARKED" not in secrets.hide(saved)
    assert secrets.fill(secrets.hide(saved)) == saved


def test_a_file_keeps_no_secret_and_no_placeholder_is_named_after_one():
    secrets = Secrets()
    secrets.take({"api_keys": ["MARKED1", "MARKED2"]}, "base")
    source = f'keys = ["MARKED1", "MARKED2"]\nAPI_KEY_2 = "MARKED3"\nos.system("wandb login MARKED{"0" * 34}")'
    redacted = secrets.take_from_file(source, "train.py", Syntax.CODE)
    assert "MARKED" not in redacted
    assert secrets.fill(redacted) == source


@pytest.mark.parametrize("written", ['"one \\"MARKED"', "'one MARKED'", "one&MARKED;(2) # a note"])
def test_a_password_in_a_file_may_hold_spaces_and_punctuation(written):
    secrets = Secrets()
    text = f"db:\n  password: {written}\n  user: me\n"
    redacted = secrets.take_from_file(text, "conf.yaml", Syntax.CONFIG)
    assert "MARKED" not in redacted + redact(yaml.safe_load(text)["db"]["password"])
    assert secrets.fill(redacted) == text


def test_packages_data_and_a_private_commit_id_are_no_key_files(tmp_path):
    ordinary = ["credentials/__init__.py", "train_secret.sh", "COMMIT", *(f"secret/{n}.png" for n in range(101))]
    for name in [*ordinary, "secrets/db", "login"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("" if "." in name else "607a30d783dfa663caf39e06633721c8d4cfcd7e")
        (tmp_path / name).chmod(0o600)
    assert set(take_snapshot(tmp_path).files) == {f"project/{name}" for name in ordinary}


def test_a_variable_that_names_the_objective_is_no_secret(project):
    variables = {"WATCHED": "val_loss"}
    project.write(runs=[{}], objective={"metric": "val_loss", "mode": "min"}, environment={"variables": variables})
    assert load_search(project.file).secrets.variables == {}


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
