"""Quantized checkpoints as their libraries write them, each with a twin in fp32 as that library reads it back."""

from support.quantized import by_compressed_tensors, by_transformers, tool

_WRITERS = {
    **dict.fromkeys(by_compressed_tensors.FORMATS, by_compressed_tensors.write),
    **dict.fromkeys(by_transformers.FORMATS, by_transformers.write),
    **dict.fromkeys(tool.FORMATS, tool.write),
}
FORMATS = tuple(_WRITERS)
# These install their libraries on first use, so their tests belong in `integration`.
TOOL_FORMATS = tuple(tool.FORMATS)
# These need a model with experts, and "mxfp4" needs gpt-oss itself.
EXPERT_FORMATS = ("ct-int4-experts", "fp8-fp4-experts", "mxfp4")


def quantize(source, target, format, group_size=32):
    """Returns two folders in `target`: the quantized checkpoint, and its twin for the oracle.

    `group_size` is that of INT4's groups and FP8's blocks. A layer whose columns do not fill whole groups stays plain,
    and the config says so. The twin has only the weights' rounding, and no scales of inputs or of the cache.
    """
    folder, twin = target / "quantized", target / "twin"
    _WRITERS[format](source, folder, twin, format, group_size)
    return folder, twin
