"""The way of examples/sft.py from a file of conversations to `from_pretrained`, with a tiny model."""

import json

import pytest
import torch
import transformers

from command import engine, json_lines
from pretrained import model_of
from tests.examples.test_examples import example, unavailable

pytestmark = pytest.mark.network


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def test_a_broken_line_and_an_unknown_role_are_named(tmp_path):
    sft = example("sft")
    (path := tmp_path / "chats.jsonl").write_text('{"messages": []}\n\n{"messages": [],}\n')
    with pytest.raises(ValueError, match="line 3 of"):
        list(sft.file_chats(path))
    with pytest.raises(ValueError, match="Assistant"):
        sft.encode(None, [*chat("One?"), {"role": "Assistant", "content": "Yes."}], 100)


def test_it_learns_the_answers_and_ships_what_it_scored(tmp_path):
    sft, base, run = example("sft"), tmp_path / "base", tmp_path / "run"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(sft.MODEL)
    except OSError as error:
        unavailable(f"the tokenizer could not be downloaded: {error}")
    labels = sft.encode(tokenizer, chat("One?", "Yes.", "Two?", "No."), 100)["labels"]
    assert tokenizer.decode([each for each in labels if each >= 0]) == "Yes.<|im_end|>\nNo.<|im_end|>\n"
    assert len(list(sft.docstring_chats())) > 80

    tokenizer.save_pretrained(base)
    model_of(vocab_size=len(tokenizer)).to(torch.bfloat16).save_pretrained(base)
    lines = [json.dumps({"messages": chat("Grüße?" * n, "Hello" + "!" * n)}) for n in range(1, 12)]
    (path := tmp_path / "chats.jsonl").write_text("\r\n".join([*lines, ""]), "utf-8-sig")
    settings = [f"--set={each}" for each in (f"path={path}", f"pretrained={base}", "lr=0.03", "epochs=2")]
    engine("run", sft.__file__, *settings, "--device=cpu", f"--run-dir={run}")
    first, last = (line for line in json_lines(run / "metrics.jsonl") if line["kind"] == "epoch")
    assert last["dev/loss"] < first["dev/loss"]

    engine("export", run, "--out", tmp_path / "tuned")
    (batch,) = sft.recipe(str(path), str(base)).eval_data
    shipped = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert shipped(**batch).loss.item() == pytest.approx(last["dev/loss"], rel=1e-5)
