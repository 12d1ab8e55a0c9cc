"""What each generation of GPU has on an SM. The tests hold it to NVIDIA's occupancy calculator."""

from __future__ import annotations

from typing import NamedTuple

from ..._common import ceil_div, round_up

KIB, WARP = 1 << 10, 32
QUARTERS = 4  # of an SM, each with its own warps and registers
REGISTER_GRAIN = 8  # for each thread


class Architecture(NamedTuple):
    shared_bytes: int
    threads: int
    blocks: int
    registers: int = 64 * KIB
    reserved_bytes: int = KIB  # of shared memory, which the driver takes for each thread block
    shared_grain: int = 128
    tensor_cores: bool = True  # mma.m16n8k16, cp.async and bfloat16
    block_scaled: bool = False  # the mma.sync that takes scales, which needs the target sm_NNa
    tight_registers: bool = False  # whether NVRTC spends more of them on the same kernel

    @property
    def block_shared_bytes(self) -> int:
        """The most that one thread block can have."""
        return self.shared_bytes - self.reserved_bytes

    def blocks_that_fit(self, threads: int, shared_bytes: int, registers: int = 1) -> int:
        """On an SM at once. `shared_bytes` is static and dynamic, and `registers` one thread's."""
        warps = ceil_div(threads, WARP)
        warp_registers = WARP * round_up(registers, REGISTER_GRAIN)
        taken = round_up(shared_bytes + self.reserved_bytes, self.shared_grain)
        return min(
            self.blocks,
            self.threads // WARP // warps,
            self.registers // QUARTERS // warp_registers * QUARTERS // warps,
            self.shared_bytes // max(taken, 1),
        )


ARCHITECTURES = {
    75: Architecture(64 * KIB, 1024, 16, reserved_bytes=0, shared_grain=256, tensor_cores=False),
    80: Architecture(164 * KIB, 2048, 32),
    86: Architecture(100 * KIB, 1536, 16),
    87: Architecture(164 * KIB, 1536, 16),
    89: Architecture(100 * KIB, 1536, 24),
    90: Architecture(228 * KIB, 2048, 32),
    100: Architecture(228 * KIB, 2048, 32, tight_registers=True),
    103: Architecture(228 * KIB, 2048, 32, tight_registers=True),
    110: Architecture(228 * KIB, 1536, 24, tight_registers=True),
    120: Architecture(100 * KIB, 1536, 24, block_scaled=True, tight_registers=True),
    121: Architecture(100 * KIB, 1536, 24, block_scaled=True, tight_registers=True),
}
OLDEST = min(ARCHITECTURES)
# What every GPU with tensor cores has had so far, and so what one that is not listed is taken for.
MODEST = Architecture(100 * KIB, 1536, 16, tight_registers=True)


def architecture_of(arch: int) -> Architecture:
    return ARCHITECTURES.get(arch, MODEST)
