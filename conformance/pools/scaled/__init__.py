"""The block-scaled pools: mxfp8 and the fp4 formats."""
