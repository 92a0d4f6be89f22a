"""A real model gives the same logits with the decorator, in a third of the launches."""

import runpy

import pytest


def test_the_example(root, capsys):
    pytest.importorskip("transformers")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    example = runpy.run_path(str(root / "examples" / "distilgpt2.py"))
    assert example["main"](["--tokens=2", "--prompt=The capital of France is"]) == 0
    *_, decode, text = capsys.readouterr().out.splitlines()
    assert decode.split()[-4:] == ["75", "->", "25", "identical"]
    assert text == "The capital of France is the capital"
