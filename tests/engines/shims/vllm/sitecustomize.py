"""Opens NIXL before torch is imported. Each has a protobuf of its own, and NIXL crashes if it binds to torch's."""

import ctypes
import os
import sys
from pathlib import Path

for folder in sys.path:
    library = Path(folder, ".nixl_cu12.mesonpy.libs", "libnixl.so")
    if library.exists():
        ctypes.CDLL(str(library), os.RTLD_NOW | os.RTLD_LOCAL)
