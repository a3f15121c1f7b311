"""How kernels are launched: tiles, streams, dependent launches and compiling ahead."""
