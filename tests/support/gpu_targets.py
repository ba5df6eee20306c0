"""Targets that use a GPU through PyTorch, and some that only raise what it would."""

import ctypes
import os

ASSERT = "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronously reported"


def pretend(error=None):
    """Only ASSERT itself spoils the stand-in driver's context."""
    if library := os.environ.get("STAND_IN_DRIVER"):
        answer = ctypes.c_int.in_dll(ctypes.CDLL(library), "answer")
        answer.value = 710 if error == ASSERT else answer.value
    if error:
        raise RuntimeError(error)
    return os.getpid()


class Pretender:
    def run(self, error=None):
        return pretend(error)


async def web_app(scope, receive, send):
    if scope["type"] == "http":
        body = str(pretend(scope["query_string"] and ASSERT)).encode()
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})


class Model:
    """Holds a share of the GPU's whole memory."""

    def __init__(self, share=0.0, word="first"):
        import torch

        self.word = word
        self.weights = torch.empty(
            int(share * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda"
        )

    def add(self, a, b):
        import torch

        return self.word, os.getpid(), (torch.tensor(a, device="cuda") + b).item()

    def allocate_too_much(self):
        import torch

        torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")

    def index_out_of_range(self):
        import torch

        return torch.zeros(2, device="cuda")[torch.tensor([5], device="cuda")].item()

    def free_share(self):
        import torch

        free, total = torch.cuda.mem_get_info()
        return free / total


class Nccl:
    def __init__(self):
        import torch

        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group("nccl")

    def all_reduce(self):
        import torch

        total = torch.tensor(torch.distributed.get_rank() + 1, device="cuda")
        torch.distributed.all_reduce(total)
        return total.item()
