"""Starting from other weights."""

import pytest
import torch
from torch import nn

from hookloop import EngineError, load_weights
from kit import Slope, assert_same_weights, descend, network


def blank():
    model = network()
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def saved(tmp_path, state):
    torch.save(state, tmp_path / "weights.pt")
    return tmp_path / "weights.pt"


def test_a_run_directory_and_a_checkpoint_both_serve(tmp_path):
    descend([1], epochs=2, run_dir=tmp_path)
    for path, expected in (tmp_path, -2), (min(tmp_path.glob("checkpoints/*")), -1):
        model = Slope()
        assert load_weights(model, str(path)) == ([], []) and model.weight == expected


@pytest.mark.parametrize("wrapper", ["", "module.", "_orig_mod.", "_orig_mod.module."])
def test_a_plain_state_dict_serves_whoever_wrapped_it(tmp_path, wrapper):
    model = blank()
    load_weights(
        model, saved(tmp_path, {wrapper + key: value for key, value in network().state_dict().items()})
    )
    assert_same_weights(model, network())


@pytest.mark.parametrize(("in_file", "in_model"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("prefix", ["encoder", "encoder."])
def test_a_prefix_selects_one_part(tmp_path, in_file, in_model, prefix):
    source = nn.ModuleDict({"encoder": network(), "encoder2": Slope(start=5)})
    target = nn.ModuleDict({"encoder": blank(), "encoder2": Slope()})
    path = saved(tmp_path, (source if in_file else source.encoder).state_dict())
    assert load_weights(target if in_model else target.encoder, path, prefix) == ([], [])
    assert_same_weights(target.encoder, network())
    assert target.encoder2.weight == 0


def test_missing_and_unexpected_keys_are_reported(tmp_path, caplog):
    state = network().state_dict()
    state["head.bias"] = state.pop("4.bias")
    mismatch = load_weights(blank(), saved(tmp_path, state))
    assert (mismatch.missing_keys, mismatch.unexpected_keys) == (["4.bias"], ["head.bias"])
    assert "missing keys" in caplog.messages[0] and "head.bias" in caplog.messages[1]


def test_a_tied_weight_is_not_missing_from_safetensors(tmp_path):
    pytest.importorskip("safetensors.torch").save_file(
        {"0.weight": torch.ones(1)}, tmp_path / "w.safetensors"
    )
    model = nn.Sequential(*[Slope()] * 2)
    assert load_weights(model, tmp_path / "w.safetensors") == ([], []) and model[1].weight == 1


@pytest.mark.parametrize(
    ("state", "prefix", "message"),
    [
        ({"other": torch.ones(1)}, "", r"no key.*'other'"),
        ({"0.bias": torch.ones(12)}, "decoder", "under the prefix 'decoder.'"),
        ({"0.bias": torch.ones(12), "4.bias": torch.ones(9)}, "", r"4.bias is \[9\] and the model's \[4\]"),
        (torch.ones(1), "", "not a state dict"),
        (Slope(), "", "unusable"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(tmp_path, state, prefix, message):
    model = blank()
    with pytest.raises(EngineError, match=message):
        load_weights(model, saved(tmp_path, state), prefix)
    assert_same_weights(model, blank())


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(EngineError, match=r"nowhere\.pt"):
        load_weights(Slope(), tmp_path / "nowhere.pt")


def two_parts(body, head, classes):
    return nn.ModuleDict(
        {body: nn.Sequential(*(nn.Linear(2, 2) for _ in range(4))), head: nn.Linear(2, classes)}
    )


@pytest.mark.parametrize("skip", ["head", "head.", "head.*", ["*d.weight", "head.b*"]])
def test_keys_are_renamed_and_skipped(tmp_path, caplog, skip):
    caplog.set_level("INFO")
    source, model = two_parts("body", "head", 3), two_parts("encoder", "head", 7)
    path = saved(tmp_path, {f"module.{key}": value for key, value in source.state_dict().items()})
    head = model.head.weight.clone()
    assert load_weights(model, path, rename={"b": "nothing", "body.": "encoder."}, skip=skip) == ([], [])
    assert_same_weights(model.encoder, source.body)
    assert model.head.weight.equal(head) and "loaded 8 of the model's 10 tensors" in caplog.text


def test_a_skipped_weight_is_not_loaded_through_the_one_that_it_is_tied_to(tmp_path):
    model = nn.ModuleDict({"embedding": (tied := Slope()), "body": Slope(), "head": tied})
    path = saved(tmp_path, dict.fromkeys(model.state_dict(), torch.ones(1)))
    assert load_weights(model, path, skip=["head.*"]) == ([], [])
    assert (model.head.weight, model.body.weight) == (0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"only 2 of the 10 keys.*'body.0.weight'.*'encoder.0.weight'.*rename="),
        ({"rename": {"bodi.": "encoder."}}, "'bodi.', which begins no key"),
        ({"rename": {"body.0": "encoder.0", "body.1": "encoder.0"}}, "two keys"),
        ({"rename": ["body."]}, "must map prefixes"),
        ({"rename": {"body.": "encoder."}, "skip": ["haed.*"]}, "matches no key"),
    ],
)
def test_a_load_that_would_miss_its_aim_is_refused(tmp_path, options, message):
    path = saved(tmp_path, two_parts("body", "head", 3).state_dict())
    with pytest.raises(EngineError, match=message):
        load_weights(two_parts("encoder", "head", 3), path, **options)
