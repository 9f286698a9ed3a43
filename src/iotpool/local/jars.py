"""The server's jars: pinned by checksum, and downloaded once into the user's cache."""

import hashlib
import logging
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from iotpool.errors import missing_extra
from iotpool.local.jvm import LocalServerError

log = logging.getLogger(__name__)

PINS = Path(__file__).with_name("pins")
VERSIONS = sorted(file.stem for file in PINS.glob("*.txt"))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "iotpool").absolute()


def server_jars(version: str) -> list[Path]:
    return fetch(PINS / f"{version}.txt")


def fetch(pins: Path) -> list[Path]:
    """The jars of a pin list, whose lines are ``sha256 group:name:version[:classifier]``."""
    checksums = {name: checksum for checksum, name in map(str.split, pins.read_text().splitlines())}
    jars = {name: cache_folder() / "jars" / f"{name.replace(':', '_')}.jar" for name in checksums}
    missing = [name for name, jar in jars.items() if not jar.exists() or _sha256(jar) != checksums[name]]
    if missing:
        log.info("Downloading %d jars into %s", len(missing), cache_folder())
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda name: _download(name, checksums[name], jars[name]), missing))
    return list(jars.values())


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _mirror() -> dict[str, str] | None:
    """The mirror of Maven Central that the user's Maven settings name, if they name one."""
    settings = Path.home() / ".m2" / "settings.xml"
    try:
        mirrors = ElementTree.parse(settings).findall("{*}mirrors/{*}mirror")
    except FileNotFoundError:
        return None
    except (OSError, ElementTree.ParseError) as error:
        raise LocalServerError(f"cannot read the Maven settings in {settings}: {error}") from error
    for wanted in {"central"}, {"*", "external:*"}:  # As in Maven, a mirror that names it comes first.
        for mirror in mirrors:
            covered = {name.strip() for name in mirror.findtext("{*}mirrorOf", "").split(",")}
            if covered & wanted and "!central" not in covered:
                return {"mirror": mirror.findtext("{*}url", "").strip().rstrip("/")}
    return None


def _download(coordinates: str, checksum: str, jar: Path) -> None:
    try:
        from jgo.maven import MavenContext, PythonResolver
    except ImportError as error:
        raise missing_extra("server", "A local server") from error

    group, name, version, *classifier = coordinates.split(":")
    jar.parent.mkdir(parents=True, exist_ok=True)
    # Only a whole, verified jar gets its final name, so processes can share the cache without a lock.
    with tempfile.TemporaryDirectory(dir=jar.parent) as scratch:
        maven = MavenContext(PythonResolver(), repo_cache=Path(scratch), remote_repos=_mirror(), timeout=60)
        artifact = maven.project(group, name).at_version(version).artifact(classifier="".join(classifier))
        try:
            download = artifact.resolve()
        except (OSError, RuntimeError) as error:
            raise LocalServerError(
                f"could not download {coordinates}: {error}; name a mirror in ~/.m2/settings.xml, "
                f"or copy {cache_folder()} from a machine that has run a local server"
            ) from error
        if _sha256(download) != checksum:
            raise LocalServerError(f"the download of {coordinates} does not have its pinned checksum")
        download.replace(jar)
