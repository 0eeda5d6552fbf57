"""The rules of the block-scaled pools. A block's peak is the largest magnitude in it."""

from kvconform.contract.rules import Rule

MXFP8 = Rule(
    "scaled.mxfp8",
    "Each 32 values are divided by the smallest power of two, from `2^-108` on, that is not below `peak / 448`, and "
    "rounded to e4m3fn with ties to even.",
)
AS_GIVEN = Rule("scaled.as-given", "An mxfp8 write that brings its scales stores values and scales as they are.")
FP4_MX = Rule(
    "scaled.fp4-mx",
    "Each 16 values are divided by the smallest power of two, from `2^-33` on, that is not below `peak / 6`, and "
    "rounded to e2m1 with ties away from zero. A value below zero keeps its sign.",
)
FP4_E4M3 = Rule(
    "scaled.fp4-e4m3",
    "Each 16 values are divided by the e4m3fn number, from `2^-9` to 448, that is nearest to `peak / 6`, and rounded "
    "to e2m1. All ties go to even, and a zero has no sign.",
)
NVFP4 = Rule(
    "scaled.nvfp4",
    "A block that is exactly its e2m1 values, one of them 6 or -6, times an e4m3fn scale and the global scale, is "
    "stored as those values and that scale.",
)
NON_FINITE = Rule("scaled.non-finite", "A NaN or an infinity spoils no block but its own.")
LAYOUT = Rule("scaled.layout", "A slot's scale bytes lie where the format's layout has them, and no others change.")
READ = Rule(
    "scaled.read",
    "A getter gives its own layer: the stored bytes, or where it dequantizes, each value times its scale in bfloat16.",
)
MOVE = Rule("scaled.move", "A move carries each slot's scales with its values, and no neighbour's.")
BACKUP = Rule("scaled.backup", "A CPU copy holds each slot's scales, and a load restores them with its values.")
BUFFER_INFOS = Rule(
    "scaled.buffer-infos", "Value buffers and scale buffers are listed apart, and an item is the bytes of one page."
)
SIZES = Rule("scaled.sizes", "A pool's size counts its value bytes and its scale bytes.")
