"""A plan skips what only repeats, and runs all else: "fits" needs evidence."""

import socket
import sys
import textwrap

import pytest

from plans import line_of, plan

MIB, GIB = 1 << 20, 1 << 30

# A sample of n tokens takes n MiB of activations, and 1 MiB for each token of its result.
SETUP = """
import itertools, random, time, torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

model = nn.Sequential(nn.Embedding(8, 1 << 18), nn.ReLU(), nn.Tanh(), nn.Sigmoid()).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def tokens(length):
    return torch.zeros(2, length, dtype=torch.long)

def pad(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True)

def loader(lengths, **options):
    samples = [torch.zeros(length, dtype=torch.long) for length in lengths]
    return DataLoader(samples, batch_size=2, collate_fn=pad, **options)

def train(batch=tokens(4)):
    model(batch.cuda()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()

def take(gib):
    return torch.empty(int(gib * 2**30), dtype=torch.uint8, device="cuda")
"""


def planned(folder, source, *options, **settings):
    result = plan(folder, SETUP + textwrap.dedent(source), *options, **settings)
    assert "look_ahead" not in [note["code"] for note in result.json["notes"]], result.stderr
    result.coverage, result.device = result.json["coverage"], result.json["devices"][0]
    result.sites = [
        (each["code"], (each["site"] or {}).get("line")) for each in result.json["reasons"]
    ]
    result.all_steps = result.json["steps"] + result.coverage["skipped_steps"]
    return result


def test_every_kind_of_schedule_fires_at_its_own_step(tmp_path):
    source = """
        class Every:
            def __init__(self, name, steps):
                self.name, self.steps, self.calls = name, steps, 0

            def __call__(self):
                self.calls += 1
                if self.calls % self.steps == 0:
                    print(self.name, self.calls)

        def is_due(step, every):
            return (step + 1) % every == 0

        callbacks, state, countdown = [Every("a", 700), Every("b", 1900)], {"step": 0}, 2222
        for step in range(10_000):
            train()
            state["step"] += 1
            countdown -= 1
            if step > 3000 and step % 450 == 0: print("late", step)
            if state["step"] in [1234]: print("milestone", state["step"])
            if not countdown: print("countdown", step)
            if is_due(step, 4100): print("helper", step)
            if step % 100 == 0:
                if step >= 8050: print("nested", step)
            if step == 20_000: take(100)
            for callback in callbacks:
                callback()
        print("for", step)

        step = 0
        while True:
            train()
            step += 1
            if step >= 3_000_000: break
        print("while", step)

        batches, step = loader([4] * 200), 0
        for epoch in range(500):
            for number, batch in enumerate(batches):
                train(batch)
                if (epoch * len(batches) + number) % 7777 == 7776: print("inline", epoch, number)
                if epoch == 300 and number == 50: print("both", epoch, number)
            size = [4, 4, 4, 4, 4, 4, 9, 4][min(epoch // 50, 7)]
        print("epochs", epoch, number)
        """
    result = planned(tmp_path, source)
    first = {}
    for line in result.stdout.splitlines():
        first.setdefault(*line.split(maxsplit=1))
    assert first == {
        "a": "700",
        "b": "1900",
        "late": "3150",
        "milestone": "1234",
        "countdown": "2221",
        "helper": "4099",
        "nested": "8100",
        "for": "9999",
        "while": "3000000",
        "inline": "77 76",
        "both": "300 50",
        "epochs": "499 99",
    }
    assert result.json["verdict"] == "fits"
    assert result.all_steps == 10_000 + 3_000_000 + 500 * 100
    assert result.json["steps"] < 1500


def test_accumulation_keeps_its_rhythm_and_meets_the_largest_batch(tmp_path):
    source = """
        steps = 0
        for number, batch in enumerate(loader([4] * 3000 + [100] + [4] * 999), 1):
            if batch.shape[1] == 100:
                print("largest", model[0].weight.grad is not None)
            model(batch.cuda()).sum().backward()
            if number % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
                steps += 1
                if steps % 333 == 0: print("evaluate", number)
        """
    result = planned(tmp_path, source)
    assert {"largest True", "evaluate 1332"} <= set(result.stdout.splitlines())
    assert (result.json["verdict"], result.all_steps) == ("fits", 500)


@pytest.mark.parametrize("options", ["", "num_workers=2, persistent_workers=True"])
def test_the_longest_batch_is_found_wherever_it_is(tmp_path, options):
    source = f"""
        data = loader([4] * 700 + [4000] + [4] * 299, {options})
        for epoch in range(3):
            for batch in data:
                train(batch)
        """
    result = planned(tmp_path, source, device="h200" if options else "t4")
    if not options:
        assert (result.returncode, result.coverage["ran_out_in"]) == (3, "largest_batch")
        assert "It ran out on the largest of" in result.text
        return
    assert (result.json["verdict"], result.all_steps) == ("fits", 1500)
    assert result.device["peak_allocated_bytes"] > 3 * 8000 << 20
    assert result.device["time"]["split_seconds"]["memory_bound"] < 0.01  # of the mean batch
    assert "the largest of 500 batches (shape [2, 4000]) and the end of the program" in result.text


def test_the_largest_item_runs_whatever_the_loop_reads(tmp_path):
    source = """
        def report(name, batch):
            train(batch)
            if batch.shape[1] > 20: print(name, batch.shape[1])

        for text in ["a b"] * 500 + ["a " * 31] + ["a b c"] * 500:
            report("text", tokens(len(text.split())))
        for length in [4] * 300 + [32] + [4] * 300:
            report("number", tokens(length))
        for batch in (tokens(33 if n == 777 else 4) for n in range(2000)):
            report("generator", batch)
        batches = iter(loader([4] * 900 + [34] + [4] * 99 + [99] * 100))
        for step in range(500):
            report("next", next(batches))
        lengths = torch.full((2000,), 6)
        lengths[1234] = 35
        padded = torch.utils.data.TensorDataset(torch.zeros(2000, 50, dtype=torch.long), lengths)
        for batch, length in DataLoader(padded, 2):
            report("trimmed", batch[:, : length.max()])
        for step in range(1, 37 * 50):
            report("curriculum", tokens(step // 50 + 1))
        """
    result = planned(tmp_path, source)
    found = {}
    for name, length in map(str.split, result.stdout.splitlines()):
        found[name] = max(found.get(name, 0), int(length))
    assert found == {
        "text": 31,
        "number": 32,
        "generator": 33,
        "next": 34,
        "trimmed": 35,
        "curriculum": 37,
    }
    assert result.json["verdict"] == "fits"


def test_steps_keep_their_meaning_also_without_an_optimizer(tmp_path):
    source = SETUP.replace("optimizer", "pass # ").replace("\npass", "\n")
    source += "for batch in loader([4] * 700 + [4000]): train(batch)"
    result = plan(tmp_path, source, "--steps", "5")
    assert (result.json["verdict"], result.json["steps"]) == ("fits", 5)
    assert "The verdict covers only those steps" in result.text


def test_a_loop_gathers_as_much_as_if_it_ran_whole(tmp_path):
    source = """
        import numpy as np
        train()
        torch.set_grad_enabled(False)
        data = loader([4] * 1999)

        def show(name, gather):
            torch.cuda.reset_peak_memory_stats()
            rows = len(gather())
            print(name, rows, torch.cuda.max_memory_allocated() >> 20)

        def listed():
            kept = []
            for batch in data:
                kept.append({"out": model(batch.cuda())})
            return torch.cat([each["out"] for each in kept])

        def grown():
            kept = torch.empty(0, 4, 1 << 18, device="cuda")
            for batch in data:
                kept = torch.cat([kept, model(batch.cuda())])
            return kept

        def through_the_host():
            kept = []
            for batch in data:
                kept.extend(model(batch.cuda())[:, 0, :8].cpu().numpy())
            features = torch.from_numpy(np.stack(kept)).cuda()
            return features @ features.T

        show("list", listed)
        show("grown", grown)
        show("slices", lambda: torch.cat([model(batch.cuda())[:, 0, 0] for batch in data]))
        show("means", lambda: torch.stack([model(batch.cuda()).mean() for batch in data]))
        show("host", through_the_host)
        """
    result = planned(tmp_path, source, device="h200")
    found = {
        name: (int(n), int(mib)) for name, n, mib in map(str.split, result.stdout.splitlines())
    }
    whole = 1999 * 4  # MiB
    copies = {"list": 2, "grown": 2, "slices": 1, "means": 0, "host": 0}
    for name, count in copies.items():
        assert found[name][0] == (1000 if name == "means" else 1999)
        assert found[name][1] == pytest.approx(count * whole, abs=0.01 * whole), name
    assert result.json["verdict"] == "fits"
    assert result.coverage["evaluations"][0]["run"] < 10


def test_a_short_program_without_an_optimizer_runs_whole(tmp_path):
    source = SETUP.replace("optimizer = ", "# ") + textwrap.dedent("""
        with torch.no_grad():
            print(sum(len(model(batch.cuda())) for batch in loader([4] * 400)))
        """)
    result = plan(tmp_path, source)
    assert result.stdout == "400\n"
    assert "The program ran to its end" in result.text


def test_invented_metrics_neither_stop_a_job_early_nor_hide_its_best_model(tmp_path):
    source = """
        class Stopper:
            patience, waited = 3, 0

            def __call__(self):
                self.waited += 1
                return self.waited >= self.patience

        best, bad, stopper = 1.0, 0, Stopper()
        for epoch in range(90):
            train()
            accuracy = model(tokens(4).cuda()).mean().item()
            if accuracy > best:
                best, bad, copy = accuracy, 0, take(1)
            else:
                bad += 1
            if bad >= 5 or stopper(): break
        print(epoch, best)
        """
    result = planned(tmp_path, source)
    assert (result.stdout, result.json["verdict"]) == ("89 0.5\n", "fits")
    assert result.device["peak_allocated_bytes"] > 2 * GIB


RUNS_OUT = {
    "each epoch keeps a graph": """
        history = []
        for epoch in range(100):
            for batch in loader([4] * 200):
                train(batch)
            history.append(model(tokens(100).cuda()).mean())
        """,
    "an evaluation meets thawed layers": """
        frozen = nn.Linear(1 << 14, 1 << 15, device="cuda").requires_grad_(False)  # 2 GiB
        second = torch.optim.Adam(frozen.parameters(), fused=True)
        for step in range(10_000):
            frozen(model(tokens(1).cuda())[..., : 1 << 14]).sum().backward()
            optimizer.step(), second.step(), second.zero_grad()
            if step == 5555: frozen.requires_grad_(True)
            if step % 1000 == 0: take(10)
        """,
    "the last job of a sweep": """
        for width in (8, 8, 8, 8, 8, 10 << 18):
            layer = nn.Linear(width, 1024, device="cuda")
            optimizer = torch.optim.SGD(layer.parameters())
            for step in range(1000):
                layer(torch.ones(width, device="cuda")).sum().backward()
                optimizer.step()
        """,
    "after an epoch of an endless iterator": """
        class Repeat:
            def __iter__(self):
                return ([0, 1] for _ in itertools.count())

        endless = iter(DataLoader(tokens(4), batch_sampler=Repeat()))
        def epoch():
            for _ in range(500): yield next(endless)

        for number in range(50):
            for batch in epoch():
                train(batch)
            if number == 49: take(10), take(10)
        """,
    "a recovery that drops batches": """
        for batch in loader([4] * 30 + [4000] + [4] * 9):
            try:
                train(batch)
            except torch.OutOfMemoryError:
                pass
        """,
}


@pytest.mark.parametrize("name", RUNS_OUT)
def test_it_runs_out_where_the_real_run_would(tmp_path, name):
    result = planned(tmp_path, RUNS_OUT[name])
    assert result.codes == ["out_of_memory"]
    if "drops" in name:
        assert "goes on, but without 1 batch" in result.text
    elif "graph" not in name:
        assert result.device["out_of_memory"][0]["requested_bytes"] == 10 * GIB


def test_a_retry_that_fetches_ahead_and_a_late_optional_import_lose_nothing(tmp_path):
    (tmp_path / "late.py").write_text(
        "def probe(): raise ImportError\ntry:\n    probe()\n    import fast\n"
        "except ImportError:\n    fast = None\n"
    )
    source = """
        def attempt(length):
            batches = iter(loader([length] * 40))
            current = next(batches)
            for following in batches:
                train(current)
                current = following
                import late

        length = 8000
        while True:
            try:
                attempt(length)
                break
            except torch.OutOfMemoryError:
                length //= 4
        """
    result = planned(tmp_path, source)
    assert (result.json["verdict"], result.json["recovered_batch_shape"]) == ("fits", [2, 500])


def test_an_imported_module_that_swallows_its_work_is_a_doubt(tmp_path):
    (tmp_path / "teacher.py").write_text(
        "import torch\ntry:\n    open('missing.pt')\n"
        "    weights = torch.empty(1 << 40, device='cuda')\nexcept OSError:\n    weights = None\n"
    )
    source = """
        for step in range(100):
            train()
            import teacher
        """
    result = planned(tmp_path, source)
    assert (result.json["verdict"], result.sites) == ("cannot_tell", [("never_ran", 3)])


def test_what_can_be_neither_run_nor_bounded_is_a_doubt_with_its_place(tmp_path):
    source = """
        def evaluate():
            return model(tokens(4).cuda())

        def is_late():
            return time.time() - began > 3600

        began = time.time()
        for step in range(10_000):
            train()
            loss = model(tokens(4).cuda()).mean().item()
            if loss < 0.1: print("harmless")
            if loss < 0.01:  # a
                evaluate()
            if is_late():  # b
                evaluate()
            try:
                open("missing")  # c
                evaluate()
            except OSError:
                pass

        for step in range(10_000):  # d
            train(tokens(1 + step * step % 997))

        class Stream(IterableDataset):
            def __iter__(self):
                for length in itertools.count(1):
                    time.sleep(0.01)
                    yield torch.zeros(length, dtype=torch.long)

        for batch in DataLoader(Stream(), batch_size=2, collate_fn=pad):  # e
            train(batch)

        found = {}
        with torch.no_grad():
            for number, batch in enumerate(loader([4] * 4000)):  # f
                found[f"file {number}"] = model(batch.cuda())[0, 0, :8].cpu()
        train()
        assert len(found) == 2000  # g
        """
    result = planned(tmp_path, source, "--look-ahead", "1")
    assert result.returncode == 4
    assert sorted(result.sites) == [("never_ran", line_of(tmp_path, f"# {c}")) for c in "abcdefg"]
    assert result.device["headroom_bytes"] is None


def test_a_few_random_sizes_are_all_tried_and_a_small_leak_is_counted(tmp_path):
    source = """
        random.seed(0)
        cache = None
        for step in range(100_000):
            size = random.choice([4, 8, 16, 64])
            train(tokens(size))
            if random.random() < 0.2:
                print("rare", model(tokens(4).cuda()).shape[0])
        print("peak", torch.cuda.max_memory_allocated() >> 20)
        before = torch.cuda.memory_allocated()
        for step in range(10_000):
            train()
            cache = (cache, take(2**-20))
        print("leak", torch.cuda.memory_allocated() - before)
        """
    result = planned(tmp_path, source)
    printed = dict(map(str.split, result.stdout.splitlines()))
    assert result.json["verdict"] == "fits"
    assert (printed["rare"], int(printed["leak"])) == ("2", pytest.approx(10_000 * 1024, rel=0.01))
    assert int(printed["peak"]) > 3 * 2 * 64


@pytest.mark.parametrize(
    ("loop", "codes"),
    [
        ("while True:\n    train()\ntake(1)", []),
        ("while time.time() > 0:\n    train()\nprint('done')", []),
        ("while time.time() > 0:\n    train()\ntake(1)", ["never_ran"]),
        ("kept = []\nwhile True:\n    train()\n    kept.append(take(2**-10))", ["growth"]),
    ],
)
def test_a_loop_that_has_no_end_in_sight(tmp_path, loop, codes):
    result = planned(tmp_path, loop, "--look-ahead", "1")
    assert (result.codes, result.json["ended"]["by"]) == (codes, "steps")


def test_streams_and_broken_samples_say_what_was_taken_on_trust(tmp_path):
    source = """
        class Stream(IterableDataset):
            def __iter__(self):
                return (torch.zeros(1 + n % 50, dtype=torch.long) for n in itertools.count())

        for batch in DataLoader(Stream(), batch_size=2, collate_fn=pad):
            train(batch)
        for batch in DataLoader(torch.zeros(100_000, 4, dtype=torch.long), batch_size=2):
            train(batch)
        data = loader([4] * 400)
        data.dataset[301] = None
        for batch in data:
            train(batch)
        """
    result = planned(tmp_path, source, "--look-ahead", "1")
    stream, stacked, _ = result.coverage["training"]
    assert result.json["verdict"] == "fits"
    assert (stream["batches"], stream["largest_shape"]) == (None, [2, 50])
    assert "has no known end. Several reach one length" in result.text
    assert (stacked["shapes"], stacked["batches"]) == ("fixed", 50_000)
    assert stacked["measured"] < 20
    assert f":{line_of(tmp_path, 'in data:')} in <module> failed at batch 151" in result.text


def test_a_model_that_never_ran_and_a_command_that_never_started_are_doubts(tmp_path):
    source = SETUP.replace("optimizer = ", "# ")
    assert plan(tmp_path, source).codes == ["never_ran"]

    source = """
        import socket
        for step in range(1000): train()
        with socket.socket() as connection:
            connection.connect(("127.0.0.1", {port}))
            connection.sendall(b"done")
        """
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = source.format(port=server.getsockname()[1])
        script = f"{sys.executable} program.py; {sys.executable} -c pass"
        result = planned(tmp_path, source, program=["--", "sh", "-c", script])
    assert (result.codes, result.json["ended"]["by"]) == (["never_ran"], "upload")


TRAINER = """
    import transformers as hf

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, input_ids, labels=None):
            out = self.inner(input_ids)
            return out.mean(), out

    def rows(lengths):
        return [{{"input_ids": torch.zeros(length, dtype=torch.long)}} for length in lengths]

    def collate(rows):
        ids = pad([row["input_ids"] for row in rows])
        return {{"input_ids": ids, "labels": ids}}

    del optimizer
    arguments = hf.TrainingArguments(
        "out", per_device_train_batch_size=2, per_device_eval_batch_size=2, report_to="none",
        train_sampling_strategy="sequential", disable_tqdm=True, {}
    )
    trainer = hf.Trainer(
        Model(), arguments, collate, rows([4] * 3000 + [40]), rows([4] * 4000),
        compute_metrics=lambda predictions: {{}},
    )
    trainer.train()
    print("steps", trainer.state.global_step)
    """
SCHEDULED = "eval_strategy='steps', eval_steps=1000, save_steps=1000"


def test_the_trainers_evaluation_gathers_its_logits_at_its_own_step(tmp_path):
    result = planned(tmp_path, TRAINER.format(SCHEDULED))
    assert (result.json["verdict"], result.coverage["ran_out_in"]) == ("does_not_fit", "evaluation")
    assert result.all_steps == 1000
    assert "which gathers 15.6 GiB from 2,000 batches" in result.text


def test_the_trainer_runs_to_its_last_step(tmp_path):
    settings = f"{SCHEDULED}, eval_accumulation_steps=100, gradient_accumulation_steps=2"
    result = planned(tmp_path, TRAINER.format(settings))
    assert (result.json["verdict"], result.all_steps) == ("fits", 3 * 751)
    assert "steps 2253" in result.stdout
    assert 1.5 * GIB < result.device["peak_allocated_bytes"] < 1.8 * GIB  # 800 MiB, twice
    assert result.coverage["checkpoint"]
    assert result.coverage["training"][0]["largest_shape"] == [1, 40]


@pytest.mark.slow
def test_lightning_validates_and_follows_the_users_schedule(tmp_path):
    source = """
        import lightning

        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = model

            def training_step(self, batch):
                if self.global_step == 7777: print("at", self.current_epoch)
                return self.model(batch).sum()

            def validation_step(self, batch):
                self.log("loss", self.model(batch).sum())

            def configure_optimizers(self):
                return optimizer

        best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="loss")
        trainer = lightning.Trainer(max_epochs=30, callbacks=[best], enable_progress_bar=False)
        trainer.fit(Task(), loader([4] * 1000), loader([4] * 900 + [200] + [4] * 99))
        """
    result = planned(tmp_path, source)
    assert (result.json["verdict"], result.all_steps) == ("fits", 30 * 500)
    assert "at 15" in result.stdout
    assert result.device["peak_allocated_bytes"] > 800 * MIB
    assert result.json["steps"] < 200
