"""The building blocks of models: attention back ends, linear layers and quantization formats."""
