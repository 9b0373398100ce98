"""The command line, `eqx-rl`. It needs the extra `cli`."""

import sys

from ..support._extras import import_extra


def main() -> None:
    try:
        import_extra("click", "cli", "`eqx-rl`")
    except ImportError as error:
        sys.exit(str(error))
    from ._commands import commands

    commands(prog_name="eqx-rl")
