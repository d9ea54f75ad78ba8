import random
import subprocess
import zlib

import pytest

from gahp.compression import compressed


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("count", [0, 1, 2, 9])
def test_it_is_one_stream_that_gzip_checks_to_its_end(count, level):
    dice = random.Random(count)
    blocks = [bytearray(dice.randbytes(dice.randint(1, 50_000)).hex().encode()) for _ in range(count)]
    pieces = list(compressed(blocks, level))
    whole = b"".join(pieces)
    assert all(pieces)
    assert subprocess.check_output(["gzip", "-d"], input=whole) == b"".join(blocks)
    assert zlib.decompress(whole, 31) == b"".join(blocks)
    cut = subprocess.run(["gzip", "-t"], input=whole[: -len(pieces[-1])], capture_output=True, check=False)
    assert cut.returncode == 1
