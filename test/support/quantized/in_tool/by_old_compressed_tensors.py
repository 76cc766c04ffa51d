"""INT4 whose groups follow the order of the activations, as compressed-tensors used to write it."""

import layers
import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams

from support.variants import read_tensors


def write(source, folder, twin, format, group_size):
    chosen, plain = layers.split_layers(read_tensors(source), group_size)
    args = QuantizationArgs(num_bits=4, strategy="group", group_size=group_size, actorder="group")
    compressor = PackedQuantizationCompressor()
    stored, dequantized = {}, {}
    for layer, weight in chosen.items():
        order = torch.randperm(weight.shape[1], generator=layers.generator_for(layers.input_of(layer)))
        g_idx = (order.argsort() // group_size).int()
        scale, _ = calculate_qparams(*weight[:, order].unflatten(1, (-1, group_size)).aminmax(dim=2), args)
        packed = compressor.compress_weight(weight, scale, args, g_idx=g_idx)
        packed |= {"weight_scale": scale, "weight_g_idx": g_idx}
        stored |= layers.under(layer, packed)
        dequantized[f"{layer}.weight"] = compressor.decompress_weight(layers.in_fp32(packed), args)
    config = QuantizationConfig(
        config_groups={"group_0": QuantizationScheme(targets=["Linear"], weights=args)},
        format="pack-quantized",
        quantization_status="compressed",
        ignore=plain,
    )
    layers.save(source, folder, twin, stored, dequantized, config.model_dump(mode="json"))
