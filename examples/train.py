"""A training loop for one device. It needs only torch, and no GPU."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
points = torch.randn(16384, 32)
loader = DataLoader(TensorDataset(points, points[:, :8].argmax(1)), batch_size=4096, shuffle=True)
model = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Dropout(0.1), nn.Linear(512, 8)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for epoch in range(3):
    for inputs, labels in loader:
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.2f}")
