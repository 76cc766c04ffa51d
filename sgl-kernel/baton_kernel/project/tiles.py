"""The tiles of `project` that autotuning tries. Each costs a compilation on a cold start, so there are few."""

from dataclasses import replace

from baton_kernel.fp8_linear.reference import MAX_UNQUANTIZED_TOKENS
from baton_kernel.launch import next_power_of_2
from baton_kernel.limits import Limits
from baton_kernel.tile import Tile

_MIN_DOT_TOKENS = 16
_MAX_TOKENS = 32
_REGISTERS = 168  # left to itself the assembler spills, to fit more programs than shared memory does
_MANY_ROWS = 8192  # enough for a program on every SM, at 64 rows each
_WARP_COLUMNS = 256  # a warp's threads take 8 each


def tiles_for(tokens: int, rows: int, depth: int, fp8_depth: int | None, limits: Limits) -> list[Tile]:
    """The candidate tiles for weights [rows, depth]. There may be none, and all fit the device.

    `fp8_depth` is the width of the weights' FP8 blocks, or None for plain weights.
    """
    if tokens == 1:
        return _one_token_tiles(depth, 1 if fp8_depth is None else 2)
    if tokens > (_MAX_TOKENS if fp8_depth is None else MAX_UNQUANTIZED_TOKENS):
        return []
    width, heights = max(_MIN_DOT_TOKENS, next_power_of_2(tokens)), (64, 32) if rows >= _MANY_ROWS else (32, 16)
    tiles = (_fit(_dot_tile(width, height, fp8_depth), fp8_depth is not None, limits) for height in heights)
    return [tile for tile in tiles if tile.stages > 0]


def _dot_tile(tokens: int, rows: int, fp8_depth: int | None) -> Tile:
    """A tensor-core tile, with as many stages as leave an SM's shared memory room for two programs."""
    depth, warps, stages = {64: (128, 4, 4), 32: (256, 4, 4), 16: (256, 2, 5)}[rows]
    if fp8_depth is not None:
        depth, stages = fp8_depth, 8
    return Tile(tokens, rows, depth, warps, stages, _REGISTERS)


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
