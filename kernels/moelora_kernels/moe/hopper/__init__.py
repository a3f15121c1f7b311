"""The fused path's GEMMs for large batches on Hopper, as one persistent kernel in Gluon.

Each SM runs one program of three warp groups. The producer takes items from a counter and fills a
ring of stages in shared memory. An item is a tile of up to 128 sorted rows by 256 channels, which
lie in two halves: gate and up, or neighbouring columns. Its stages are its K steps and then its
adapters. Two consumers multiply 64 rows each, so the next item loads while this one is stored.
"""
