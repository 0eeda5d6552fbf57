"""The platform hands SGLang a paged allocator of its own, and leaves the other classes as they are."""

from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform


class ToyPlatform(SRTPlatform):
    _enum = PlatformEnum.OOT
    device_name = "toy"
    device_type = "cpu"

    def get_paged_allocator_cls(self) -> type:
        from toy_platform.allocator import ToyAllocator  # SGLang's allocators import the platform.

        return ToyAllocator
