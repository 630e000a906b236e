import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugllm import Error
from snugllm.engine.hardware.gpu_catalog import LISTINGS, named_gpu, other_machine, sized_gpu
from support import GIB, refused


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("RTX 4090 24GB", ["4090", "rtx4090", " RTX-4090 ", "NVIDIA GeForce RTX 4090", "4090 24g"]),
        ("RTX 4090 Laptop 16GB", ["NVIDIA GeForce RTX 4090 Laptop GPU"]),
        ("RTX 4070 Ti 12GB", ["4070ti", "rtx_4070_TI"]),
        ("RTX 4060 Ti 16GB", ["4060 ti 16gb", "4060Ti 16 GB", "4060ti-16"]),
        ("A100 80GB", ["NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe", "a100-80g"]),
        ("H100 80GB", ["h100", "NVIDIA H100 80GB HBM3"]),
        ("H100 PCIe 80GB", ["NVIDIA H100 PCIe"]),
        ("A10G 24GB", ["a10g"]),
        ("T4 16GB", ["Tesla T4"]),
        ("RTX PRO 6000 96GB", ["NVIDIA RTX PRO 6000 Blackwell Workstation Edition"]),
    ],
)
def test_loose_spellings_and_nvidia_smis_find_the_gpu(name, spellings):
    assert {named_gpu(spelling).name for spelling in spellings} == {name}


def test_every_gpu_is_found_by_the_name_that_an_error_offers():
    for gpu in LISTINGS:
        assert named_gpu(gpu.name).name == gpu.name and 0.9 < gpu.usable_gib / gpu.sold_as_gb < 1


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("a100", '2 GPUs. Choose from "A100 40GB", "A100 80GB"'),
        ("6000", "RTX A6000.*RTX 6000 Ada.*RTX PRO 6000"),
        ("rx 7900", r"figures for\.\s+For any other"),
        ("rtx 4091", "Did you mean 'RTX 4090 24GB'"),
        ("4090 48gb", "Did you mean 'RTX 4090 24GB'.*--gpu-memory"),
        ("3070 laptop", "not an NVIDIA GPU that snugllm has figures for"),
        ("", "--gpu-memory"),
    ],
)
def test_a_gpu_is_never_guessed(typed, words):
    with refused("bad_setting", words):
        named_gpu(typed)


@given(st.text() | st.from_regex(r"(rtx|a|h|\d{1,4}|ti|gb| |-){1,6}", fullmatch=True))
def test_any_text_is_a_gpu_or_an_error(typed):
    for find in (named_gpu, sized_gpu):
        try:
            assert GIB // 4 <= find(typed).total_bytes <= 4096 * GIB
        except Error as error:
            assert error.code == "bad_setting" and "--gpu" in error.message


@pytest.mark.parametrize("typed", ["2x RTX 3090", "2X3090", "3090x2", "rtx 3090 * 2", "1x3090, RTX 3090"])
def test_a_count_is_that_many_gpus(typed):
    assert other_machine(typed, None, None, display=True) == other_machine(
        "3090,3090", None, None, display=True
    )
