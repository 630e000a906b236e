"""Another machine: common GPUs by name, any GPU by its memory, and RAM by its size."""

import difflib
import re
from dataclasses import dataclass, replace

from ..errors import BadSetting, brief
from ..units import GIB, parse_size
from .device import Device, absent_gpu, absent_host, with_desktop


@dataclass(frozen=True)
class Listing:
    model: str
    sold_as_gb: int
    usable_gib: float  # CUDA's total, rounded down: drivers differ by about 1%
    capability: tuple[int, int]
    gigabytes_a_second: int

    @property
    def name(self) -> str:
        return f"{self.model} {self.sold_as_gb}GB"


# capability: (model, the size on the box, usable GiB, GB/s)
_GPUS = {
    (6, 1): [("GTX 1080", 8, 7.9, 320), ("GTX 1080 Ti", 11, 10.9, 484), ("P40", 24, 22.4, 346)],
    (7, 0): [("V100", 16, 15.7, 900), ("V100", 32, 31.7, 900)],
    (7, 5): [
        ("GTX 1660 Super", 6, 5.6, 336),
        ("RTX 2060", 6, 5.6, 336),
        ("RTX 2070", 8, 7.6, 448),
        ("RTX 2080", 8, 7.6, 448),
        ("RTX 2080 Ti", 11, 10.5, 616),
        ("Titan RTX", 24, 23.4, 672),
        ("T4", 16, 14.5, 320),
    ],
    (8, 0): [("A100", 40, 39.3, 1555), ("A100", 80, 79.1, 1935)],
    (8, 6): [
        ("RTX 3050", 8, 7.6, 224),
        ("RTX 3060", 12, 11.6, 360),
        ("RTX 3060 Ti", 8, 7.6, 448),
        ("RTX 3070", 8, 7.6, 448),
        ("RTX 3070 Ti", 8, 7.6, 608),
        ("RTX 3080", 10, 9.6, 760),
        ("RTX 3080", 12, 11.6, 912),
        ("RTX 3080 Ti", 12, 11.6, 912),
        ("RTX 3090", 24, 23.5, 936),
        ("RTX 3090 Ti", 24, 23.5, 1008),
        ("RTX A4000", 16, 15.6, 448),
        ("RTX A5000", 24, 23.5, 768),
        ("RTX A6000", 48, 47.4, 768),
        ("A10", 24, 22.0, 600),
        ("A10G", 24, 22.0, 600),
        ("A40", 48, 44.3, 696),
    ],
    (8, 9): [
        ("RTX 4060", 8, 7.6, 272),
        ("RTX 4060 Laptop", 8, 7.6, 256),
        ("RTX 4060 Ti", 8, 7.6, 288),
        ("RTX 4060 Ti", 16, 15.5, 288),
        ("RTX 4070", 12, 11.5, 504),
        ("RTX 4070 Laptop", 8, 7.6, 256),
        ("RTX 4070 Super", 12, 11.5, 504),
        ("RTX 4070 Ti", 12, 11.5, 504),
        ("RTX 4070 Ti Super", 16, 15.5, 672),
        ("RTX 4080", 16, 15.5, 717),
        ("RTX 4080 Laptop", 12, 11.5, 432),
        ("RTX 4080 Super", 16, 15.5, 736),
        ("RTX 4090", 24, 23.5, 1008),
        ("RTX 4090 Laptop", 16, 15.5, 576),
        ("RTX 4000 Ada", 20, 19.5, 360),
        ("RTX 4500 Ada", 24, 23.5, 432),
        ("RTX 5000 Ada", 32, 31.4, 576),
        ("RTX 6000 Ada", 48, 47.3, 960),
        ("L4", 24, 21.9, 300),
        ("L40S", 48, 44.3, 864),
    ],
    (9, 0): [
        ("H100", 80, 79.1, 3350),
        ("H100 PCIe", 80, 79.1, 2000),
        ("H100 NVL", 94, 93.0, 3900),
        ("H200", 141, 139.7, 4800),
    ],
    (10, 0): [("B200", 180, 178.3, 7700)],
    (12, 0): [
        ("RTX 5060", 8, 7.5, 448),
        ("RTX 5060 Ti", 8, 7.5, 448),
        ("RTX 5060 Ti", 16, 15.4, 448),
        ("RTX 5070", 12, 11.4, 672),
        ("RTX 5070 Ti", 16, 15.4, 896),
        ("RTX 5080", 16, 15.4, 960),
        ("RTX 5080 Laptop", 16, 15.4, 896),
        ("RTX 5090", 32, 31.3, 1792),
        ("RTX 5090 Laptop", 24, 23.4, 896),
        ("RTX PRO 6000", 96, 94.9, 1792),
    ],
}
LISTINGS = tuple(
    Listing(model, sold_as, usable, capability, speed)
    for capability, gpus in _GPUS.items()
    for model, sold_as, usable, speed in gpus
)
_NOISE = r"nvidia|geforce|tesla|[rg]tx|gpu|generation|blackwell|workstation|server|edition|sxm\d?|hbm\de?"
_SIZE = r"(?<![a-z\d])(\d{1,3}) ?g(?:i?b)?(?![a-z\d])"
_TIMES = r" ?(?<![rt])[x*\N{MULTIPLICATION SIGN}] ?"  # not the x of RTX or RX
_COUNTED = (rf"(?P<count>[1-9]\d?){_TIMES}(?P<gpu>.+)", rf"(?P<gpu>.+?){_TIMES}(?P<count>[1-9]\d?)")
_LARGEST_BYTES = 4096 * GIB
MOST_GPUS = 16
_CONSUMER = re.compile(r"[GR]TX \d{4}\b(?! Ada)|Titan")


def _words(name: str) -> set[str]:
    """`rtx3080ti` and `RTX 3080 Ti` both give 3080 and ti."""
    return set(re.findall(r"[a-z]+|\d+", re.sub(_NOISE, " ", name.lower())))


def matches(typed: str) -> list[Listing]:
    """A model that is named in full hides those whose names go on: 4070 is not the 4070 Ti."""
    size = re.search(_SIZE, typed.lower())
    words = _words(re.sub(_SIZE, " ", typed.lower()))
    sized = [gpu for gpu in LISTINGS if not size or gpu.sold_as_gb == int(size[1])]
    for wanted in (words, words - {"pcie"}):
        partly = [gpu for gpu in sized if wanted and wanted <= {*_words(gpu.model), str(gpu.sold_as_gb)}]
        if partly:
            return [gpu for gpu in partly if _words(gpu.model) <= wanted] or partly
    return []


def other_machine(names: str | None, sizes: str | None, ram: str | None, *, display: bool) -> list[Device]:
    """From --gpu or --gpu-memory, which are lists, and --ram. A first consumer GPU drives the `display`."""
    typed, read = (sizes, sized_gpu) if names is None else (names, named_gpu)
    listed = [] if typed is None else typed.split(",", MOST_GPUS)
    entries = [each for entry in listed for each in _repeated(entry.strip())]
    if len(entries) > MOST_GPUS:
        raise BadSetting(f"{brief(typed)} is more than {MOST_GPUS} GPUs.", "Name fewer.")
    gpus = [read(entry) for entry in entries]
    if gpus and display and _CONSUMER.match(gpus[0].name):
        gpus[0] = with_desktop(gpus[0])
    if gpus[1:]:
        gpus = [replace(gpu, index=index, limited_by=f"cuda:{index}") for index, gpu in enumerate(gpus)]
    return gpus if ram is None else [*gpus, absent_host(_size_bytes("--ram", ram))]


def _repeated(entry: str) -> list[str]:
    """`2x3090` and `3090 x 2` are both two of them."""
    for form in _COUNTED:
        if found := re.fullmatch(form, entry, re.IGNORECASE):
            return [found["gpu"]] * int(found["count"])
    return [entry]


def named_gpu(typed: str) -> Device:
    found = matches(typed[:100])
    if len(found) > 1:
        choices = ", ".join(f'"{gpu.name}"' for gpu in found)
        raise BadSetting(f"--gpu {brief(typed)} could be {len(found)} GPUs.", f"Choose from {choices}.")
    if not found:
        names = {gpu.name.lower(): gpu.name for gpu in LISTINGS}
        near = [gpu.name for gpu in matches(re.sub(_SIZE, " ", typed[:100].lower()))]
        near = near or [names[name] for name in difflib.get_close_matches(typed[:100].lower(), names, 3, 0.6)]
        question = f"Did you mean {' or '.join(map(repr, near))}? " * bool(near)
        raise BadSetting(
            f"--gpu {brief(typed)} is not an NVIDIA GPU that snugllm has figures for.",
            f"{question}For any other, give its memory, as in --gpu-memory 24GiB.",
        )
    gpu = found[0]
    return absent_gpu(gpu.name, int(gpu.usable_gib * GIB), gpu.capability, gpu.gigabytes_a_second * 10**9)


def sized_gpu(typed: str) -> Device:
    return absent_gpu("a GPU", _size_bytes("--gpu-memory", typed))


def _size_bytes(flag: str, typed: str) -> int:
    try:
        size_bytes = parse_size(typed)
    except BadSetting as error:
        raise BadSetting(f"{flag}: {error.message}", error.fix) from None
    if not GIB // 4 <= size_bytes <= _LARGEST_BYTES:
        raise BadSetting(f"{flag} is {brief(typed)}.", "Give 256MiB to 4TiB, with its unit, as in 24GiB.")
    return size_bytes
