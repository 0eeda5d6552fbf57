"""The known defects of SGLang's pools under decode context parallelism."""

from kvconform.conformance.upstream.defect import Defect

DEFECTS = [
    Defect(
        "dcp-backup-takes-slots-for-rows",
        "Under decode context parallelism, the MLA pool's CPU copy indexes a rank's rows with the slots of all ranks.",
        ("0.5.16", "0.5.19"),
        ["pool.dcp_mla"],
        ["call.completes", "dcp.backup"],
        "a CPU copy is made or loaded with two or more ranks",
        lambda at: at.named("get_cpu_copy", "load_cpu_copy") and at.config.dcp_size > 1,
    ),
]
