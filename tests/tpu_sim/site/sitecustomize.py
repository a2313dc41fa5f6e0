"""Loaded by every Python process under the simulator. It makes torch_tpu and tpuchat find chips."""

import importlib.machinery
import os
import sys


def before_torch():
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        # The plugin spots a collective while it compiles one, so no program may come from a cache.
        os.environ["TORCH_TPU_TIER2_COMPILATION_CACHE"] = "disabled"
        os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
        os.environ.pop("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", None)
        os.environ["TPU_SIM_MAILBOX"] = os.path.join(os.environ["TPU_SIM_FOLDER"], f"mailbox-{os.getppid()}")
        os.makedirs(os.environ["TPU_SIM_MAILBOX"], exist_ok=True)


def fit_four_chips(hardware):
    hardware.get_tpu_device_name = lambda: "TPU v5p"
    hardware._scan_pci_tpus = lambda: (4, hardware._V5P_TOPOLOGY)


def find_the_made_up_chips(chips):
    folder, scan = os.environ["TPU_SIM_FOLDER"], chips.on_the_bus
    chips.on_the_bus = lambda root=None: [
        chips.Chip(chip.generation, folder + chip.node) for chip in scan(chips.Path(folder))
    ]


def replace_tpu_only_operations(torch):
    """torch_tpu lowers these to forms that only a TPU can run. Equal arithmetic stands in for them."""
    if "TPU_SIM_KEEP_LOWERING" in os.environ or not hasattr(torch, "tpu") or not torch.accelerator.is_available():
        return

    def cumsum(x, dim, *, dtype=None):
        x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)).transpose(dim, -1)
        for power in range((x.shape[-1] - 1).bit_length()):
            x = x + torch.nn.functional.pad(x[..., : -(2**power)], (2**power, 0))
        return x.transpose(dim, -1).clone(memory_format=torch.contiguous_format)

    def cummax(x, dim):
        x = x.transpose(dim, -1)
        indices = torch.arange(x.shape[-1], device=x.device).expand(x.shape)
        for power in range((x.shape[-1] - 1).bit_length()):
            earlier, its_index = (
                torch.cat([one[..., : 2**power], one[..., : -(2**power)]], -1) for one in (x, indices)
            )
            x, indices = torch.maximum(x, earlier), torch.where(earlier > x, its_index, indices)
        return tuple(one.transpose(dim, -1).clone(memory_format=torch.contiguous_format) for one in (x, indices))

    def grouped_mm(rows, weights, offs=None, bias=None, out_dtype=None):
        group = (torch.arange(len(rows), device=rows.device)[:, None] >= offs).sum(1)
        return torch.bmm(rows[:, None], weights.index_select(0, group))[:, 0].clone()

    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.simulated_operations = torch.library.Library("aten", "IMPL")  # They last while this object does.
    for name, function in (("cumsum", cumsum), ("cummax", cummax), ("_grouped_mm", grouped_mm)):
        torch.simulated_operations.impl(name, function, "PrivateUse1", allow_override=True)


class PatchingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        if self.name == "torch":
            before_torch()
        super().exec_module(module)
        PATCHES[self.name](module)


class PatchingFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in PATCHES else None
        if spec:
            spec.loader = PatchingLoader(name, spec.origin)
        return spec


PATCHES = {
    "torch": replace_tpu_only_operations,
    "torch_tpu._internal.utils.hardware": fit_four_chips,
    "tpuchat.chips": find_the_made_up_chips,
}
sys.meta_path.insert(0, PatchingFinder)
