"""BDR under Accelerate: torchrun --nproc-per-node=2 examples/with_accelerate.py"""

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

import fastbdr

accelerator = Accelerator(cpu=not torch.cuda.is_available())
torch.manual_seed(0)
true_labels = torch.arange(1001) % 4
labels = torch.cat([(true_labels[:100] + 1) % 4, true_labels[100:]])
train_set = TensorDataset(torch.randn(1001, 4) + 5 * torch.eye(4)[true_labels], labels)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

bdr = fastbdr.BDR(train_set, process_group=dist.group.WORLD)  # None in a single process
loader = DataLoader(bdr.dataset, batch_size=16, sampler=bdr.sampler)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
accelerator.register_for_checkpointing(bdr)

for _ in range(bdr.sampler.epoch, 8):
    for index, (x, y) in loader:
        optimizer.zero_grad()
        accelerator.backward(bdr.cross_entropy(model(x), y, index))
        optimizer.step()
    bdr.step()

is_removed = ~bdr.keep
accelerator.print(f"the last epoch had {bdr.history[-1].recorded} samples")
accelerator.print(
    f"removed {is_removed.sum()} samples, with {is_removed[:100].sum()} of the 100 mislabelled"
)
accelerator.end_training()
