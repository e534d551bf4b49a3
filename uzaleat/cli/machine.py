"""The commands that measure and describe the machine: bench and devices."""

import textwrap
from typing import TYPE_CHECKING, Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.terminal import show, show_fields, show_json
from uzaleat.options import counted

if TYPE_CHECKING:
    from uzaleat.backends.vulkan import CompiledShader
    from uzaleat.benchmarking.profiling import Profile

MIN_SHOWN = 0.005  # of a step's time


@click.command(cls=flags.Command)
@flags.architecture
@flags.section(
    "Fine-tuning",
    flags.flag("--from from_", "FILE|NAME", "Time the tuning of this model, named as for `train`."),
    flags.flag("--lora", int, "Freeze its weights, and learn a change of this rank."),
)
@flags.section(
    "Timing",
    flags.flag("--seconds", float, "How long to measure.  [default: 5]"),
    flags.flag("--profile", bool, "Also show each op's time, its share of the machine's ceiling, and its line."),
    flags.flag("--shaders", bool, "Run nothing: compile a GPU's shaders, and show what its driver says of each."),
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
    if result.shaders is not None:
        _show_shaders(result.shaders, result.device)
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


def _show_shaders(shaders: "list[CompiledShader]", device: str) -> None:
    for one in shaders:
        threads, *constants = one.constants
        show(f"{one.shader} {constants}: {threads} threads, launched {counted(one.launches, 'time')}")
        figures = ", ".join(f"{name}={value}".replace(" ", "\xa0") for name, value in one.statistics.items())
        for line in textwrap.wrap(figures, 116, break_on_hyphens=False):
            show("    " + line.replace("\xa0", " "))
    silence = "" if any(one.statistics for one in shaders) else " Its driver tells nothing about them."
    show(f"{counted(len(shaders), 'pipeline')} compiled for {device}.{silence}")


def _show_profile(profile: "Profile") -> None:
    ceilings, total = profile.ceilings, sum(op.seconds for op in profile.ops)
    show(f"\nCeilings: {ceilings.flops / 1e9:,.0f} GFLOP/s, and {ceilings.bytes_per_s / 1e9:,.1f} GB/s from memory.")
    if scaling := profile.scaling:
        show(f"Of a step, {scaling.serial_share:.1%} is serial, and {scaling.waiting_share:.1%} is spent waiting.")
    show()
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
    matrix, pairs = gpu["cooperative_matrix"], "in pairs" if gpu["has_fp16"] else "no"
    remark = "; --gpu takes this one" if gpu["chosen"] else "" if gpu["usable"] else "; it cannot be used"
    show()
    show_fields(
        {
            f"Device {gpu['index']}": f"{gpu['name']} ({gpu['kind']}{remark})",
            "Driver": f"{gpu['driver']}, Vulkan {gpu['api_version']}",
            "Memory": f"{gpu['memory_bytes'] >> 20:,} MiB, {gpu['free_bytes'] >> 20:,} MiB free, "
            f"{gpu['binding_bytes'] >> 20:,} MiB in one binding",
            "Workgroups": f"{gpu['workgroup_threads']:,} threads, {gpu['shared_bytes'] >> 10} KiB shared, "
            f"subgroups of {gpu['subgroup_size']}",
            "Half": f"cooperative matrices of {' x '.join(map(str, matrix))}" if matrix else pairs,
            "INT8": "dot products" if gpu["has_dots"] else "no",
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
