"""One script, and the same weights, on a laptop, under torchrun and under Slurm.

python examples/same_everywhere.py --nprocs 2
torchrun --nproc-per-node 2 examples/same_everywhere.py
srun --ntasks 2 python examples/same_everywhere.py
python examples/same_everywhere.py --nprocs 1 --batch-size 32
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchferry


def train(model, loader):
    model = torchferry.ddp(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    share = torchferry.shard(loader, seed=0)
    for _ in range(10):
        for batch in share:
            inputs, targets = torchferry.to_device(batch)
            loss = nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nprocs", type=int, help="by default, what torchrun or srun started, or one for each GPU")
    parser.add_argument("--batch-size", type=int, default=16, help="for each rank")
    parser.add_argument("--save", metavar="FILE", help="where to write the weights")
    options = parser.parse_args()

    torch.manual_seed(0)  # under torchrun or srun every rank runs these lines, and must get the same data
    inputs = torch.randn(256, 4)
    targets = inputs.sin().sum(dim=1, keepdim=True)
    loader = DataLoader(TensorDataset(inputs, targets), options.batch_size, shuffle=True)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))

    losses = torchferry.launch(train, model, loader, nprocs=options.nprocs)

    if torchferry.rank() == 0:
        print(f"ranks: {len(losses)}, loss on all the data: {nn.functional.mse_loss(model(inputs), targets):.5f}")
        if options.save:
            torch.save(model.state_dict(), options.save)


if __name__ == "__main__":
    main()
