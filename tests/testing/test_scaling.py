import torch

from torchkeel.testing import create_scaling_case


def test_a_grad_scaler_trains_as_its_control_does(scaling_case, device):
    control, scaled, plain_optimizer, scaled_optimizer, data, loss_fn, skip_iter = scaling_case
    scaler = torch.amp.GradScaler(device.type, init_scale=128.0)
    initial = control[0].weight.clone()
    for step, (inputs, targets) in enumerate(data):
        plain_optimizer.zero_grad()
        loss_fn(control(inputs), targets).backward()
        scaled_optimizer.zero_grad()
        scaler.scale(loss_fn(scaled(inputs), targets)).backward()
        if step == skip_iter:
            scaled[1].weight.grad.fill_(torch.inf)
        else:
            plain_optimizer.step()
        scaler.step(scaled_optimizer)
        scaler.update()

    assert scaler.get_scale() == 64
    assert not torch.equal(control[0].weight, initial)
    torch.testing.assert_close(scaled.state_dict(), control.state_dict())


def test_the_twins_share_no_memory_and_take_any_optimizer():
    case = create_scaling_case("cpu", torch.float16, torch.optim.AdamW, {"lr": 0.1})
    assert case.mod_control[0].weight.data_ptr() != case.mod_scaling[0].weight.data_ptr()
    assert isinstance(case.opt_scaling, torch.optim.AdamW)
    assert case.opt_scaling.defaults["lr"] == 0.1
    assert case.data[0][0].dtype == torch.float16
