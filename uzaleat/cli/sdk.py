"""uzaleat sdk"""

import click

from uzaleat.cli import flags
from uzaleat.cli.terminal import show, show_fields


@click.command(cls=flags.Command)
@flags.section(
    "Print only",
    flags.flag("--include", bool, "The folder of uzaleat.h, uzaleat.hpp and uzaleat_op.glsl."),
    flags.flag("--pkg-config-path", bool, "The folder of uzaleat.pc, for pkg-config and meson."),
)
@flags.debug
def sdk(include: bool, pkg_config_path: bool) -> None:
    """Show where the C, C++ and GLSL headers are."""
    from uzaleat.locations import sdk_folder

    folder = sdk_folder()
    if include:
        show(str(folder / "include"))
    if pkg_config_path:
        show(str(folder))
    if not include and not pkg_config_path:
        show_fields({"Headers": folder / "include", "PKG_CONFIG_PATH": folder})
