"""These fail when torch changes a private name that the amp plugin uses."""

import torch

from hookloop_amp._torch_private import unscale, update_scale


def test_unscaling_multiplies_and_flags():
    gradients, overflow = [torch.tensor([8.0])], torch.zeros(())
    unscale(gradients, overflow, torch.tensor(0.25))
    assert (gradients[0].item(), overflow.item()) == (2, 0)
    unscale([torch.tensor([torch.inf])], overflow, torch.tensor(0.25))
    assert overflow.item() == 1


def test_the_scale_grows_after_the_interval_and_backs_off():
    scale, good_updates, scales = torch.tensor(8.0), torch.tensor(0, dtype=torch.int32), []
    for overflow in (0.0, 0.0, 1.0):
        update_scale(scale, good_updates, torch.tensor(overflow), growth=3, backoff=0.5, interval=2)
        scales.append(scale.item())
    assert scales == [8, 24, 12]
