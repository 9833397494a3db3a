"""Leaks for four steps, then runs out of memory. So each part of a result has something in it."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(1024, 1024, bias=False, device=device)
optimizer = torch.optim.SGD(model.parameters())
outputs = []
for _ in range(4):
    output = model(torch.ones(64, 1024, device=device))
    output.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    outputs.append(output.detach())
if output.max() > 1e9:  # a plan has to guess this
    print("diverged")
torch.empty(1 << 40, device=device)
