"""NVML and the driver library, called as C callers do, and vLLM where it is refused."""

import json

from plans import plan

GIB = 1 << 30
PROGRAM = """
    import json, torch
    from ctypes import CDLL, byref, c_size_t, c_uint, c_uint64, c_void_p, create_string_buffer
    from torchkeel import virtual_gpu
    from torchkeel.virtual_gpu.vendors.nvidia import driver

    nvml, card, count, seen = CDLL("libnvidia-ml.so.1"), c_void_p(), c_uint(), {}
    assert nvml.nvmlInitWithFlags(0) == nvml.nvmlDeviceGetCount_v2(byref(count)) == 0
    seen["cards"] = count.value, nvml.nvmlDeviceGetHandleByIndex_v2(1, byref(card))
    nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(card))
    name = create_string_buffer(96)
    seen["name"] = [nvml.nvmlDeviceGetName(card, name, n) for n in (4, 96)], name.value.decode()
    nvml.nvmlDeviceGetTemperature(card, 0, byref(count))

    def used():
        nvml.nvmlDeviceGetMemoryInfo(card, memory := (c_uint64 * 3)())
        assert (memory[1], memory[0]) == torch.cuda.mem_get_info()
        return memory[2]

    before = used()
    kept = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    levels = [used()]
    driver.load(virtual_gpu.active())
    cuda, address, pages, size = CDLL("libcuda.so.1"), c_uint64(), c_uint64(), c_size_t(10 << 30)
    cuda.cuMemAddressReserve(byref(address), size)
    seen["created"] = [cuda.cuMemCreate(byref(pages), size) for _ in range(2)]
    cuda.cuMemMap(address, size, 0, pages)
    cuda.cuMemRelease(pages)
    levels.append(used())
    cuda.cuMemUnmap(address, size)
    seen["levels"] = [level - before for level in (*levels, used())]
    print(json.dumps(seen))
"""


def test_nvml_and_the_driver_share_the_card_with_pytorch(tmp_path):
    result = plan(tmp_path, PROGRAM, device="t4", fresh=True)
    assert json.loads(result.stdout) == {
        "cards": [1, 2],  # NVML_ERROR_INVALID_ARGUMENT
        "name": [[7, 0], "Tesla T4"],  # NVML_ERROR_INSUFFICIENT_SIZE
        "created": [0, 2],  # CUDA_ERROR_OUT_OF_MEMORY
        "levels": [GIB, 11 * GIB, GIB],  # pages last as long as their mapping
    }, result.stderr
    assert "NVML's sensors read as those of an idle card" in result.text
    assert result.json["server"] is None


def test_another_release_of_vllm_can_be_imported_but_not_started(tmp_path):
    files = {
        "vllm/__init__.py": "",
        "vllm/entrypoints/llm.py": "class LLM:\n    def __init__(self, model): ...",
        "vllm-0.7.3.dist-info/METADATA": "Name: vllm\nVersion: 0.7.3",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    result = plan(tmp_path, "from vllm.entrypoints.llm import LLM; print('imported'); LLM('m')")
    assert (result.stdout, result.codes) == ("imported\n", ["unsupported"])
    assert "can't run vLLM 0.7.3" in result.text
    assert "torchkeel follows vLLM 0.19 and 0.36" in result.text
