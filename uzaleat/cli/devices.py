"""uzaleat devices"""

from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.terminal import show, show_fields, show_json


def _show_gpu(gpu: dict[str, Any]) -> None:
    matrix = gpu["cooperative_matrix"]
    remark = "; --gpu takes this one" if gpu["chosen"] else "" if gpu["usable"] else "; too old to use"
    show()
    show_fields(
        {
            f"Device {gpu['index']}": f"{gpu['name']} ({gpu['kind']}{remark})",
            "Driver": f"{gpu['driver']}, Vulkan {gpu['api_version']}",
            "Memory": f"{gpu['memory_bytes'] >> 20:,} MiB, {gpu['binding_bytes'] >> 20:,} MiB in one binding",
            "Workgroups": f"{gpu['workgroup_threads']:,} threads, {gpu['shared_bytes'] >> 10} KiB shared, "
            f"subgroups of {gpu['subgroup_size']}",
            "Half": f"cooperative matrices of {' x '.join(map(str, matrix))}" if matrix else "no",
        }
    )


@click.command(cls=flags.Command)
@flags.output
def devices(as_json: bool) -> None:
    """List the CPU and the Vulkan devices."""
    found = uzaleat.devices()
    if as_json:
        show_json(found)
        return
    cpu = found["cpu"]
    show(f"CPU: {cpu['instruction_set']}{' with bf16' * cpu['bf16']}, {cpu['threads']} threads")
    for gpu in found["gpus"]:
        _show_gpu(gpu)
    if found["vulkan_problem"]:
        show(f"No Vulkan device: {found['vulkan_problem']}")
