"""The ``iotpool`` command. A subcommand's module loads only when it runs, which keeps start-up short."""

import gc
import os
import resource
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

# Name: (module that exports ``command`` or one of this name, line in ``iotpool --help``).
_SUBCOMMANDS = {
    "import": ("import_", "Load files, or keep a folder in step."),
    "collect": ("collect", "Store the messages of an MQTT broker."),
    "query": ("query", "Run SQL, and print or save the result."),
    "export": ("transfer", "Save data and schema as a folder of Parquet files."),
    "copy": ("transfer", "Copy data and schema between servers, or from the tree to a table."),
    "server": ("server", "Run a local IoTDB server in a folder."),
}


class _NoPandas:
    """pyarrow loads pandas, if it can find it, the first time that it is given a Python list."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("the iotpool command does not load pandas", name=name)


def _fit_address_limit() -> None:
    """glibc reserves 64 MiB of addresses for each thread, which ``ulimit -v`` counts as memory in use."""
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        import ctypes

        arena_max = -8
        with suppress(AttributeError):  # Other C libraries have neither the habit nor the function.
            ctypes.CDLL(None).mallopt(arena_max, 1)


class _LazyGroup(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs as the whole process, which can do without pandas and NumPy's thread pool."""
        sys.meta_path.insert(0, _NoPandas())
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        # Arrow's own allocator cannot use the memory that NumPy has freed, and fresh memory is slow.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        _fit_address_limit()
        # Like Ctrl-C, so that temporary files and a local server do not outlive the command.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # Most of what the collector would visit are modules, on the way in and again on the way out.
        gc.set_threshold(100_000)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            gc.freeze()

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUBCOMMANDS:
            return None
        module = import_module(f"{__name__}.{_SUBCOMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, "command", None) or getattr(module, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _SUBCOMMANDS.items()])


@click.group("iotpool", cls=_LazyGroup)
@click.version_option(package_name="iotpool")
def main() -> None:
    """Fast, safe writes into Apache IoTDB."""
