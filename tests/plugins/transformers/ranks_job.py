"""Under torchrun: two ranks with unequal batches make the update of one large batch."""

import copy

import torch.distributed as dist

from hookloop import Engine, Recipe, WarmupCosine
from hookloop_microbatch import Microbatch
from pretrained import assert_same_update, by_hand, engine_for, model_of, own_loss, split, text

BATCH = text([2, 3, 12, 9, 20, 4])

for sharded in [], ["shard"]:
    for plugins in [], ["pack", "recompute"], ["pack", Microbatch(max_seqs=2)]:
        model = model_of()
        start, (loss, reference) = copy.deepcopy(model), by_hand(model, BATCH)
        engine = engine_for(model, split(BATCH), *sharded, *plugins)
        (epoch,) = engine.train()
        assert abs(epoch["train/loss"] - loss) < 1e-5
        found = copy.deepcopy(start)
        found.load_state_dict(
            {key: each.full_tensor() if sharded else each for key, each in model.state_dict().items()}
        )
        assert_same_update(found, reference, start)
        print("agrees", flush=True)

# The ranks are unequally far through the epoch when its only update is made, and must take the same rate.
model = model_of()
data = [text(seed=dist.get_rank() + n) for n in range(2 - dist.get_rank())]
recipe = Recipe(model=model, step=own_loss, train_data=data, accumulate=2, schedule=WarmupCosine())
engine = Engine(recipe, plugins=["progress"], device="cpu")
engine.train()
first, second = engine.run.gather(model.lm_head.weight.sum().item())
assert first == second != model_of().lm_head.weight.sum().item()
print("agrees", flush=True)
dist.barrier()
