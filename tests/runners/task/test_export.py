import os
import stat

import pytest
import torch

import tuner
from tests.support import NOISY, ROOT
from tuner.api import export_best
from tuner.errors import SearchFailed

pytestmark = pytest.mark.slow


def search_with(project, method):
    (project.folder / "exports.py").write_text(f"from noisy import Noisy\n\n\nclass Exports(Noisy):\n    {method}\n")
    return project.write(NOISY, task="exports.py:Exports", search={"trials": 1}, loop={"length": "1 epochs"}).inline()


def modes_of(files):
    return {stat.S_IMODE(file.stat().st_mode) for file in files}


@pytest.fixture
def umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


@pytest.mark.parametrize("member", ["pass", "export = True", "def export(self): return 1"])
def test_without_the_method_the_tensors_are_exported_with_the_usual_permissions(project, tmp_path, umask, member):
    files = export_best(search_with(project, member), tmp_path / "best")
    assert [file.name for file in files] == ["config.yaml", "weights.safetensors"]
    assert modes_of(files) == {0o640}


def test_a_failed_export_says_where_and_leaves_the_folder_as_it_was(project, tmp_path):
    run = search_with(project, "def export(self, folder): (folder / 'model').write_text('half'); raise KeyError(7)")
    (tmp_path / "best").mkdir()
    (tmp_path / "best/model").write_text("earlier")
    with pytest.raises(SearchFailed, match=r"(?s)export failed.*exports\.py.*KeyError: 7"):
        export_best(run, tmp_path / "best")
    assert [file.read_text() for file in (tmp_path / "best").iterdir()] == ["earlier"]


def save_tiny_gpt2(folder):
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*alphabet, "<|endoftext|>"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=257, n_positions=64, n_embd=128, n_layer=2, n_head=2, bos_token_id=256, eos_token_id=256
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def test_the_lora_example_loads_its_backbone_once_and_from_pretrained_loads_its_export(
    project, tmp_path, umask, monkeypatch
):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    save_tiny_gpt2(tmp_path / "tiny")
    loads = []
    load = AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda name: loads.append(name) or load(name))
    project.file = ROOT / "search_spaces/lora/search.yaml"
    run = project.inline(
        ("storage", str(project.run.parent)),
        ("base.model", str(tmp_path / "tiny")),
        ("base.examples", 40),
        ("search", {"method": "random", "trials": 2, "halving": False, "verify": False}),
        ("loop.length", "4 steps"),
        ("loop.evaluate_every", "2 steps"),
    )
    assert [trial["state"] for trial in run.status()["trials"]] == ["completed", "completed"]
    assert len(loads) == 1
    first, second = (run.weights(trial).saved for trial in run.state.trials.values())
    assert first.shared == second.shared
    assert first.size < sum(file.size for file in first.shared) / 10

    files = export_best(run, tmp_path / "best")
    assert modes_of(files) == {0o640}
    ids = AutoTokenizer.from_pretrained(tmp_path / "best")("The class", return_tensors="pt").input_ids
    exported = load(tmp_path / "best")
    task = tuner.load_best(run)
    assert task.evaluate(task.trial)["loss"] == pytest.approx(run.best()["score"])
    torch.testing.assert_close(exported(ids).logits, task.model(ids).logits)
    assert not torch.allclose(exported(ids).logits, load(tmp_path / "tiny")(ids).logits, atol=1e-4)
    assert exported.lm_head.weight is exported.transformer.wte.weight
