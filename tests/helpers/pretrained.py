"""Small Transformers models with random weights, and padded batches for them."""

import copy

import torch
import transformers

from hookloop import Engine, Recipe

WORDS = 32
SIZES = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ = {
    **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in [("layers", 1), ("ffn_dim", 16)]},
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "decoder_start_token_id": 1,
}
OWN = {
    "bart": SEQ2SEQ,
    "whisper": SEQ2SEQ | {"num_mel_bins": 4, "max_source_positions": 6},
    "t5": {"d_ff": 16, "d_kv": 4, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    "mixtral": {"num_key_value_heads": 1, "num_local_experts": 4},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 4},
    "wav2vec2": {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [2], "num_conv_pos_embeddings": 4}
    | {"num_conv_pos_embedding_groups": 2, "apply_spec_augment": False, "feat_extract_norm": "layer"},
}


def model_of(family="llama", head="CausalLM", **options):
    """It has no dropout, unless the options give it some."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | OWN.get(family, {}) | options)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float) and key not in options:
            setattr(config, key, 0.0)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def text(lengths=(2, 3, 12, 9), left=False, seed=0):
    ids = torch.randint(3, WORDS, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    batch = {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    if left:
        return {
            k: torch.stack([r.roll(-n) for r, n in zip(v, lengths, strict=True)]) for k, v in batch.items()
        }
    return batch


def split(batch, at=2):
    return [{key: value[part] for key, value in batch.items()} for part in (slice(at), slice(at, None))]


def own_loss(model, batch):
    return model(**batch)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 1.0)


def engine_for(model, data, *plugins, step=own_loss, **options):
    """It makes one update from all the batches."""
    recipe = Recipe(model=model, step=step, optimizer=sgd, train_data=data, accumulate=len(data))
    return Engine(recipe, plugins=plugins, device="cpu", **options)


def by_hand(model, batch, step=own_loss):
    """The loss of one batch, and a copy of the model after that update."""
    reference = copy.deepcopy(model)
    loss = step(reference, batch)
    loss = loss if isinstance(loss, torch.Tensor) else loss["loss"]
    loss.backward()
    sgd(reference).step()
    return loss.item(), reference


def assert_same_update(found, expected, start, tolerance=1e-4):
    """The tolerance is a share of the distance that the update moves the weights."""
    found, expected, start = (
        torch.cat([each.detach().float().flatten() for each in model.parameters()])
        for model in (found, expected, start)
    )
    assert (found - expected).norm() <= tolerance * (expected - start).norm() != 0


def assert_like_one_batch(model, batch, data, *plugins, step=own_loss, tolerance=1e-4):
    start, (loss, reference) = copy.deepcopy(model), by_hand(model, batch, step)
    engine = engine_for(model, data, *plugins, step=step)
    assert abs(engine.evaluate(data)["loss"] - loss) <= tolerance * abs(loss)
    engine.train()
    assert_same_update(model, reference, start, tolerance)
