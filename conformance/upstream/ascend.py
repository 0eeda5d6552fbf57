"""The known defects of SGLang's Ascend classes."""

DEFECTS = []
