"""ptxas before 13.3 drops a mask on a float that was just converted to half precision."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import ints, same

import devabs
from devabs.compat.ptxas import mended

PROGRAM = """.version 8.7
.target sm_80
.address_size 64
.visible .entry masks(.param .u64 place) {{
.reg .b16 %rs<4>; .reg .b32 %r<6>; .reg .b64 %rd;
ld.param.u64 %rd, [place];
ld.global.v2.b32 {{%r0, %r1}}, [%rd+8];
cvt.rn.{half}.f32 %rs0, %r0;
cvt.rn.{half}.f32 %rs1, %r1;
{masks}
st.global.v2.b16 [%rd], {{%rs2, %rs3}};
ret;
}}"""
MASKS = {
    "as it is": "and.b16 %rs2, %rs0, 32767;\nand.b16 %rs3, %rs1, 32767;",
    "negative": "and.b16 %rs2, %rs0, -128;\nand.b16 %rs3, %rs1, -128;",
    "widened": "\n".join(
        f"cvt.u32.u16 %r{2 + n}, %rs{n};\nand.b32 %r{4 + n}, %r{2 + n}, 0x7f80;\ncvt.u16.u32 %rs{2 + n}, %r{4 + n};"
        for n in (0, 1)
    ),
}


@pytest.mark.parametrize("half", ["f16", "bf16"])
@pytest.mark.parametrize("masks", MASKS)
def test_tritons_assembler_keeps_both_masks(half, masks, tmp_path):
    if not (triton := importlib.util.find_spec("triton")):
        pytest.skip("it needs Triton's ptxas")
    tools = Path(triton.origin).parent / "backends/nvidia/bin"
    (tmp_path / "masks.ptx").write_text(mended(PROGRAM.format(half=half, masks=MASKS[masks])))
    subprocess.run([tools / "ptxas", "-arch", "sm_80", "masks.ptx", "-o", "masks.cubin"], cwd=tmp_path, check=True)
    code = subprocess.check_output([tools / "nvdisasm", "masks.cubin"], cwd=tmp_path, text=True)
    assert len(re.findall(r"LOP3", code)) == 2, code


def test_a_mask_on_anything_else_is_left_alone():
    program = PROGRAM.format(half="s16", masks=MASKS["as it is"])
    assert mended(program) == program


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_inductors_kernels_keep_their_masks(dtype, place, inference):
    def fn(x, y):
        total = x + y.T
        bits = total.to(dtype).view(torch.int16)
        return total.abs().to(dtype), bits & 0x7F80, bits.int() & 0xFF00, total.copysign(x).to(dtype)

    fast = devabs.compile(fn, replay="require")
    for _ in range(3):
        x, y = ints(128, 256, device=place), ints(256, 128, device=place)
        same(fast(x, y), fn(x, y))
