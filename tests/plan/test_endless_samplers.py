"""Loaders whose one iterator serves every pass, as those of Ultralytics do."""

from plans import plan


def test_an_endless_validation_loader_is_not_taken_for_training(tmp_path):
    source = """
        import itertools, torch
        from torch.utils.data import DataLoader

        class Endless(DataLoader):
            def __init__(self, count):
                super().__init__(torch.ones(count, 8), batch_sampler=itertools.repeat([0]))
                self.iterator = super().__iter__()

            def __len__(self):
                return len(self.dataset)

            def __iter__(self):
                for _ in range(len(self)):
                    yield next(self.iterator)

        model = torch.nn.Linear(8, 8).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        training, validation = Endless(6), Endless(4)
        for epoch in range(2):
            for batch in training:
                model(batch.cuda()).sum().backward()
                optimizer.step()
            with torch.no_grad():
                for batch in validation:
                    model(batch.cuda())
        """
    coverage = plan(tmp_path, source).json["coverage"]
    assert [each["batches"] for each in coverage["training"]] == [6]
    assert [each["batches"] for each in coverage["evaluations"]] == [4]
