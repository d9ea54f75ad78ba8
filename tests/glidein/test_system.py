"""There is no GPU to test on, so the text is in the form that nvidia-smi prints."""

import pytest

from glidein.system import distribution, gpu_properties

ROWS = "GPU-aa, NVIDIA A100, 40960, 8.0\nGPU-bb, Tesla T4, 15360, [N/A]\n"
REPORT = "Driver Version    : 535.54\nCUDA Version      : 12.2\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('ID="almalinux"\nID_LIKE="rhel"\nVERSION_ID="9.4"\n', ("AlmaLinux9", 9, 904)),
        ("VERSION_ID='22.04'\nID=ubuntu\n", ("Ubuntu22", 22, 2204)),
        ("ID=arch\n", (None, None, None)),
    ],
)
def test_distributions(text, expected):
    assert tuple(map(distribution(text).get, ("OpSysAndVer", "OpSysMajorVer", "OpSysVer"))) == expected


def test_only_our_gpus_are_described():
    facts = gpu_properties(ROWS, REPORT, ["GPU-aa"])
    assert len(facts["AvailableGPUs"]) == 1
    assert [facts[f"GPUs_{key}"] for key in ("Capability", "GlobalMemoryMb", "MaxSupportedVersion")] == [
        8.0,
        40960,
        12020,
    ]


def test_a_number_could_be_any_gpu():
    facts = gpu_properties(ROWS, REPORT, ["0"])
    assert [gpu["DeviceName"] for gpu in facts["AvailableGPUs"]] == ["NVIDIA A100", "Tesla T4"]
    assert "GPUs_GlobalMemoryMb" not in facts
