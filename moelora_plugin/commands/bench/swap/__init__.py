"""The level `swap`: many adapters in little memory, and loads beside decoding."""
