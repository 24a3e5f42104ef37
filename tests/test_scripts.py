import subprocess
from pathlib import Path

import pytest

ENVIRONMENT = Path(__file__).parents[1] / "scripts" / "_environment"


@pytest.mark.parametrize(
    ("machine", "extra"),
    [
        ("driver 13.0 9.0", "cuda13"),
        ("driver 13.0 7.0", "cuda12"),
        ("driver 12.4 9.0", "cuda12"),
        ("TPU_ACCELERATOR_TYPE=v5e-1", "tpu"),
        (":", ""),
    ],
)
def test_the_extra_follows_the_accelerator(machine, extra):
    script = f"""
        set -euo pipefail
        source "{ENVIRONMENT}"
        unset TPU_ACCELERATOR_TYPE
        has_tpu_device() {{ false; }}
        nvidia-smi() {{ return 127; }}
        driver() {{
            version=$1 compute=$2
            nvidia-smi() {{ if [ $# = 0 ]; then echo "| CUDA Version: $version |"; else echo $compute; fi; }}
        }}
        {machine}
        accelerator_extra
    """
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == extra
