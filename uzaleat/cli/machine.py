"""The commands that measure and describe the machine: bench and devices."""

from typing import TYPE_CHECKING, Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.terminal import show, show_fields, show_json

if TYPE_CHECKING:
    from uzaleat.benchmarking.profiling import Profile

MIN_SHOWN = 0.005  # of a step's time


@click.command(cls=flags.Command)
@flags.architecture
@flags.section(
    "Timing",
    flags.flag("--seconds", float, "How long to measure.  [default: 5]"),
    flags.flag("--profile", bool, "Also show each op's time, its share of the machine's ceiling, and its line."),
    flags.BATCH,
    flags.SEED,
    flags.MEMORY,
)
@flags.compute
@flags.output
def bench(as_json: bool, **options: Any) -> None:
    """Time training steps on random tokens."""
    result = uzaleat.bench(monitor=Display(), **options)
    if as_json:
        show_json(result)
        return
    show_fields(
        {
            "Speed": f"{result.tokens_per_s:,.0f} tokens/s, in the median of {result.steps:,} steps",
            "Parameters": result.parameters and f"{result.parameters:,}",
            "Peak memory": f"{result.peak_mb:,.0f} MiB",
            "Device": result.device,
        }
    )
    if result.profile:
        _show_profile(result.profile)


def _show_profile(profile: "Profile") -> None:
    ceilings, total = profile.ceilings, sum(op.seconds for op in profile.ops)
    show(f"\nCeilings: {ceilings.flops / 1e9:,.0f} GFLOP/s, and {ceilings.bytes_per_s / 1e9:,.1f} GB/s from memory.\n")
    shown = [op for op in profile.ops if op.seconds >= MIN_SHOWN * total]
    width = max((len(op.op) for op in shown), default=0)
    show(f" Time        ms  Calls    Of ceiling  {'Op':{width}}  Line")
    for op in shown:
        time = f"{op.seconds / total:5.1%} {op.seconds * 1e3:9.3f} {op.calls:6,}"
        show(f"{time} {op.share_of_ceiling:5.0%} {op.bound:7}  {op.op:{width}}  {op.source or '(the host)'}")
    if rest := profile.ops[len(shown) :]:
        seconds = sum(op.seconds for op in rest)
        show(f"{seconds / total:5.1%} {seconds * 1e3:9.3f} {sum(op.calls for op in rest):6,}{'':16}{len(rest)} others")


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
