"""Builds libmultipeer.so from the repository around this folder, and puts it into the package."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

REPOSITORY = Path(__file__).resolve().parent.parent


def version() -> str:
    header = REPOSITORY / "capi/include/multipeer.h"
    if not header.exists():
        raise SystemExit("multipeer needs its whole repository: install from a checkout or git URL")
    return ".".join(re.findall(r"#define MP_VERSION_[A-Z]+ (\d+)", header.read_text()))


class BuildWithLibrary(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        prefix = Path("." if self.editable_mode else self.build_lib, "multipeer/native")
        shutil.rmtree(prefix, ignore_errors=True)
        if subprocess.call(["bash", REPOSITORY / "capi/install.sh", prefix]) != 0:
            raise SystemExit("multipeer's library was not built, for the reason above")
        shutil.copy(REPOSITORY / "LICENSE", prefix)
        shutil.rmtree(prefix / "lib/multipeer/nvshmem")  # it is for building programs
        for link in filter(Path.is_symlink, list(prefix.glob("lib/**/*"))):
            link.unlink()  # a wheel would hold a copy
        shutil.rmtree(prefix / "lib/pkgconfig")  # it needs one of those links


class WheelForAnyPython(bdist_wheel):  # type: ignore[misc]
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", sysconfig.get_platform().replace("-", "_")


class PlatformDistribution(Distribution):  # type: ignore[misc]
    def has_ext_modules(self) -> bool:
        return True


setup(
    version=version(),
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildWithLibrary, "bdist_wheel": WheelForAnyPython},
)
