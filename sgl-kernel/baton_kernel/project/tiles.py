"""The tiles of `project` that autotuning tries. Each costs a compilation on a cold start, so there are few."""

from dataclasses import replace

from baton_kernel.fp8_linear.reference import MAX_UNQUANTIZED_TOKENS
from baton_kernel.launch import next_power_of_2
from baton_kernel.limits import Limits
from baton_kernel.tile import Tile

_MIN_DOT_TOKENS = 16
_MAX_FEW_TOKENS, _MAX_TOKENS = 32, 128
_REGISTERS = 168  # left to itself the assembler spills, to fit more programs than shared memory does
_MANY_ROWS = 8192  # enough for a program on every SM, at 64 rows each
_SOME_ROWS = 4096  # enough for those programs to draw all of the memory's bandwidth, if each has a whole SM
_WARP_COLUMNS = 256  # a warp's threads take 8 each


def tiles_for(tokens: int, rows: int, depth: int, fp8_depth: int | None, limits: Limits) -> list[Tile]:
    """The candidate tiles for weights [rows, depth]. There may be none, and all fit the device.

    `fp8_depth` is the width of the weights' FP8 blocks, or None for plain weights.
    """
    if tokens == 1:
        return _one_token_tiles(depth, 1 if fp8_depth is None else 2)
    if tokens > (_MAX_TOKENS if fp8_depth is None else MAX_UNQUANTIZED_TOKENS):
        return []
    width, is_fp8 = max(_MIN_DOT_TOKENS, next_power_of_2(tokens)), fp8_depth is not None
    tiles = [Tile(width, *shape, _REGISTERS) for shape in _dot_shapes(rows)]
    if fp8_depth is not None:
        tiles = [replace(tile, depth=fp8_depth, stages=8) for tile in tiles]
    elif tokens > _MAX_FEW_TOKENS:  # cuBLAS is as fast here, so only a wide GEMM's epilogue gains
        tiles = [Tile(width, 128, 64, 4, 3)] * (rows >= _MANY_ROWS)
    return [fitted for tile in tiles if (fitted := _fit(tile, is_fp8, limits)).stages > 0]


def _dot_shapes(rows: int) -> list[tuple[int, int, int, int]]:
    """The rows, depth, warps and stages of tensor-core tiles. But for the one of eight stages, an SM holds two."""
    if rows >= _SOME_ROWS:
        return [(64, 128, 4, 4 if rows >= _MANY_ROWS else 8), (32, 256, 4, 4)]
    return [(32, 256, 4, 4), (16, 256, 2, 5)]


def _fit(tile: Tile, is_fp8: bool, limits: Limits) -> Tile:
    """Drops stages until 16-bit inputs surely fit. A tile that is timed must run as it is, so it is not `fitted`."""
    wide_weight_bytes = 2 * tile.rows * tile.depth
    step_bytes = 2 * tile.tokens * tile.depth + (wide_weight_bytes // 2 if is_fp8 else wide_weight_bytes)
    room_bytes = limits.shared_memory_bytes - (wide_weight_bytes if is_fp8 else 0)
    return replace(tile, stages=min(tile.stages, room_bytes // step_bytes))


def _one_token_tiles(depth: int, scale: int) -> list[Tile]:
    """GEMV tiles: two that loop over a row, and one that loads all or much of it before it waits for its input.

    All warps lie along the depth, as they do over the input, so that nothing passes through shared memory in the loop.
    """
    whole = max(_WARP_COLUMNS, min(next_power_of_2(depth), 4096))
    shapes = (8, min(whole, 1024)), (2 * scale, min(whole, 2048)), (4 * scale, whole)
    return [Tile(1, height, columns, min(8, columns // _WARP_COLUMNS), 1) for height, columns in dict.fromkeys(shapes)]
