"""What a job keeps on the host is reported, and takes no RAM in a plan."""

from plans import plan

GIB = 1 << 30


def test_gathered_logits_and_offloaded_state_are_counted_but_not_written(tmp_path):
    source = """
        import resource, numpy, torch
        from transformers.trainer_pt_utils import nested_concat

        def peak_mib():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

        def logits(tokens):
            return torch.randn(1, tokens, 1 << 15, device="cuda").cpu()

        weights = torch.randn(1 << 27, device="cuda").cpu().requires_grad_()
        optimizer = torch.optim.AdamW([weights])
        before = peak_mib()
        weights.grad = torch.full([1 << 27], 0.0).pin_memory()
        weights.grad.copy_(torch.randn(1 << 27, device="cuda"))
        optimizer.step()
        batches = [logits(32) for _ in range(256)]
        scores = torch.cat(batches).log_softmax(-1) * 2
        joined = numpy.concatenate([each.numpy() for each in batches], axis=0)
        padded = nested_concat(joined, logits(16).numpy())
        assert (scores.shape, padded.shape) == ((256, 32, 1 << 15), (257, 32, 1 << 15))
        print(peak_mib() - before)

        data = torch.ones(1 << 20)
        assert torch.cat([data, torch.zeros(1 << 20)]).mul_(3).sum() == 3 << 20
        assert numpy.concatenate([data.numpy()] * 2).sum() == 2 << 20
        assert not data.zero_().any()
        shared = torch.ones(1 << 20).share_memory_()
        assert not shared.zero_().any()
        """
    result = plan(tmp_path, source)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 400
    # Four tensors of the optimizer's, of 0.5 GiB, and four of 1 GiB; then Python itself.
    assert 6 * GIB < result.json["host_memory_bytes"] < 7.5 * GIB
    assert "Host RAM: about" in result.text
    assert result.json["versions"].keys() >= {"torch", "transformers"}


def test_a_device_map_fills_two_cards_and_the_verdict_names_what_it_offloads(tmp_path):
    source = """
        import safetensors.torch, accelerate, torch
        model = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096, bias=False) for _ in range(4)])
        model = accelerate.dispatch_model(model, {"0": 0, "1": 1, "2": 1, "3": "cpu"})
        with torch.no_grad():
            model(torch.ones(1, 4096, device="cuda"))
        """
    result = plan(tmp_path, source, "--cards", "2")
    assert result.returncode == 0, result.stderr
    assert sorted((d["device"], d["verdict"]) for d in result.json["devices"]) == [
        (0, "fits"),
        (1, "fits"),
    ]
    headline = "Fits on 2 x t4, but only with 25% of the weights (64.0 MiB) offloaded to the host."
    assert headline in result.text


def test_unwritten_tensors_may_exceed_the_ram_of_this_machine_even_at_a_fork(tmp_path):
    source = """
        import psutil, torch

        room = psutil.virtual_memory().total + psutil.swap_memory().total + (1 << 30)
        flat = torch.empty(room, dtype=torch.uint8)
        pieces = [torch.empty(1 << 22) for _ in range(room >> 24)]
        assert len(list(torch.utils.data.DataLoader(range(2), num_workers=1))) == 2
        torch.nn.Linear(8, 8).cuda()(torch.ones(8, device="cuda"))
        try:
            flat.as_strided([room], [0]).fill_(1)  # as large, but harmless were it not refused
        except RuntimeError as error:
            print(error)
        """
    result = plan(tmp_path, source)
    assert result.codes == ["never_ran"], result.stderr  # a real run would have got past it
    assert "more than this machine's RAM" in result.stdout
