"""The PyTorch front: checks, tracing of functions, operators and autograd, allocation and streams."""

import torch

# PyTorch takes exp, log, cos and the like from MKL, which looks at the processor in the first such call of a process.
# If threads share that call, one may get a kernel that is right to only four digits. One number is never shared.
# See https://github.com/pytorch/pytorch/issues/188792.
torch.ones(1, dtype=torch.float32, device="cpu").exp()
