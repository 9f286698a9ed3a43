"""Translates the flags of IoTDB's ``import-data``, so that scripts written for it keep working."""

import re
from collections.abc import Iterable, Iterator, Mapping

import click

_LONG_FORMS = {
    "--source": "-s",
    "--host": "-h",
    "--port": "-p",
    "--timezone": "-tz",
    "--timestamp_precision": "-tp",
    "--sql_dialect": "-sql_dialect",
    "--table": "-table",
    "--use_aligned": "-aligned",
    "--fail_dir": "-fd",
    "--file_type": "-ft",
    "--type_infer": "-ti",
    "--use_ssl": "-usessl",
    "--ssl_protocol": "-ssl_protocol",
    "--trust_store": "-ts",
    "--trust_store_pwd": "-tpw",
    "--key_store": "-ks",
    "--key_store_pwd": "-kpw",
    # These three tune import-data itself and change nothing that is stored, so they are ignored.
    "--batch_size": "-batch",
    "--thread_num": "-tn",
    "--lines_per_failed_file": "-lpf",
}
_FLAGS = {*_LONG_FORMS.values(), "-db", "-u", "-pw"}
_RENAMED = {"-u": "--username", "-pw": "--password", "-tz": "--zone", "-tp": "--precision"}
# The pairs of -ti that ask for what the importer does anyway.
_OUR_INFERENCE = {"boolean=boolean", "float=double", "double=double", "NaN=double"}


def translate(arguments: list[str], options: Mapping[str, bool]) -> list[str]:
    """The arguments in our own terms. ``options`` says of each of our options whether it takes a value."""
    if arguments in (["-h"], ["-help"]):
        return ["--help"]
    flags: dict[str, str] = {}
    ours: list[str] = []
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        name, joined, value = argument.partition("=")
        flag = _LONG_FORMS.get(name, name)
        if flag not in _FLAGS:
            count = len(rest) if argument == "--" else int(options.get(argument, False))
            ours += [argument, *rest[:count]]
            del rest[:count]
        elif flag in flags:
            raise click.UsageError(f"{name} is given twice")
        else:
            flags[flag] = value if joined else _take_value(name, flag, rest, options)
    has_database = any(argument.partition("=")[0] == "--database" for argument in ours)
    return [*_options(flags), *_table_options(flags, has_database), *ours]


def _take_value(name: str, flag: str, rest: list[str], options: Iterable[str]) -> str:
    if flag in ("-aligned", "-usessl") and not (rest and rest[0].lower() in ("true", "false")):
        return "true"
    if rest and rest[0].partition("=")[0] not in {*_FLAGS, *_LONG_FORMS, *options}:
        return rest.pop(0)
    if flag == "-pw":
        return str(click.prompt("Password", hide_input=True, err=True))
    raise click.UsageError(f"{name} needs a value")


def _options(flags: dict[str, str]) -> Iterator[str]:
    yield from (f"{option}={flags[flag]}" for flag, option in _RENAMED.items() if flag in flags)
    for flag in flags.keys() & {"-ts", "-tpw", "-ks", "-kpw"}:
        raise click.UsageError(f"{flag}: Java key stores cannot be read; give a PEM file with --ca-file")
    if not re.fullmatch(r"TLS(v1\.[23])?", protocol := flags.get("-ssl_protocol", "TLS"), re.IGNORECASE):
        raise click.UsageError(f"-ssl_protocol {protocol} is not supported; use TLSv1.2 or TLSv1.3")
    if flags.get("-ft", "csv").lower() != "csv":
        raise click.UsageError("-ft must be csv; SQL scripts and TsFiles still need import-data")
    if flags.keys() & {"-h", "-p", "-usessl"}:
        host = flags.get("-h", "127.0.0.1")
        scheme = "iotdbs://" if _is_true(flags, "-usessl", "false") else ""
        host = f"[{host.strip('[]')}]" if ":" in host else host
        yield f"--url={scheme}{host}:{flags.get('-p', 6667)}"
    if not _is_true(flags, "-aligned", "true"):
        yield "--no-aligned"
    if "-ti" in flags:
        yield from _inference_options(flags["-ti"])
    if "-fd" in flags:
        yield f"--rejects={flags['-fd'].rstrip('/')}/"
    if "-s" in flags:
        yield from ("--import-data-files", f"./{flags['-s']}" if flags["-s"].startswith("-") else flags["-s"])


def _inference_options(pairs: str) -> list[str]:
    wanted = set(pairs.replace(" ", "").split(",")) - _OUR_INFERENCE
    if wanted <= {"int=long", "long=long"}:
        return ["--whole-numbers=INT64"] if wanted else []
    if wanted <= {"int=double", "long=double"}:
        return ["--whole-numbers=DOUBLE"]
    raise click.UsageError(
        f"-ti {pairs} is not supported: whole numbers become long or double, and fractions double;"
        " declare other types with --type COL=TYPE"
    )


def _table_options(flags: dict[str, str], has_database: bool) -> Iterator[str]:
    named = flags.keys() & {"-db", "-table"}
    dialect = flags.get("-sql_dialect", "table" if named else "tree").lower()
    if dialect not in ("tree", "table"):
        raise click.UsageError(f"-sql_dialect must be tree or table, not {dialect!r}")
    complete = "-table" in flags and (has_database or "-db" in flags)
    if (dialect == "table" and not complete) or (dialect == "tree" and named):
        raise click.UsageError("-sql_dialect table, -db and -table go together")
    if "-db" in flags:
        yield f"--database={flags['-db']}"
    if "-table" in flags:
        yield f"--to={flags['-table']}"


def _is_true(flags: dict[str, str], flag: str, default: str) -> bool:
    value = flags.get(flag, default).lower()
    if value not in ("true", "false"):
        raise click.UsageError(f"{flag} must be true or false, not {value!r}")
    return value == "true"
