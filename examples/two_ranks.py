"""BDR under DistributedDataParallel: torchrun --nproc-per-node=2 examples/two_ranks.py"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import fastbdr

dist.init_process_group("gloo")
torch.manual_seed(0)
true_labels = torch.arange(1001) % 4
labels = torch.cat([(true_labels[:100] + 1) % 4, true_labels[100:]])
train_set = TensorDataset(torch.randn(1001, 4) + 5 * torch.eye(4)[true_labels], labels)
model = DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

bdr = fastbdr.BDR(train_set, process_group=dist.group.WORLD)
loader = DataLoader(bdr.dataset, batch_size=16, sampler=bdr.sampler)
for _ in range(8):
    for index, (x, y) in loader:
        loss = bdr.cross_entropy(model(x), y, index)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    bdr.step()

if dist.get_rank() == 0:
    is_removed = ~bdr.keep
    print(
        f"removed {is_removed.sum()} samples, with {is_removed[:100].sum()} of the 100 mislabelled"
    )
dist.destroy_process_group()
