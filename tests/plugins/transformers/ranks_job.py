"""Under torchrun: two ranks with unequal batches make the update of one large batch."""

import copy

import torch.distributed as dist

from hookloop_microbatch import Microbatch
from pretrained import assert_same_update, by_hand, engine_for, model_of, split, text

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
dist.barrier()
